apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: conformal-streamer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: conformal-streamer }
