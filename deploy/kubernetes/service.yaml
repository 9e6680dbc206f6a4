# For Prometheus service discovery: no other client connects to the workers.
apiVersion: v1
kind: Service
metadata:
  name: conformal-streamer
  labels: { app.kubernetes.io/name: conformal-streamer }
spec:
  clusterIP: None
  publishNotReadyAddresses: true # recovering and stopped workers must be scraped too
  selector: { app.kubernetes.io/name: conformal-streamer }
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
