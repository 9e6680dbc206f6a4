# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml]
images:
  - name: conformal-streamer
    newName: conformal-streamer # where you pushed the image
    newTag: local
# The generated name holds a hash of the file, so an edit rolls the pods.
configMapGenerator:
  - name: conformal-streamer
    files: [streamer.toml]
