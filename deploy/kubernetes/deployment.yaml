apiVersion: apps/v1
kind: Deployment
metadata:
  name: conformal-streamer
spec:
  replicas: 2 # one for each shard, and one standby
  selector:
    matchLabels: { app.kubernetes.io/name: conformal-streamer }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  progressDeadlineSeconds: 3600 # a pod is not ready until it has restored its shards
  template:
    metadata:
      labels: { app.kubernetes.io/name: conformal-streamer }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: conformal-streamer }
      initContainers:
        # The image's compiled kernels go to a writable volume, since another CPU compiles its own.
        - name: kernels
          image: conformal-streamer
          command: [sh, -c, "cp -R /var/cache/numba/. $NUMBA_CACHE_DIR && python -m streamer.warm_up"]
          env: &environment
            - { name: NUMBA_CACHE_DIR, value: /tmp/numba }
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
          resources: &resources
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: streamer
          image: conformal-streamer
          command: [streamer, run, -c, /etc/streamer/streamer.toml]
          env: *environment
          envFrom:
            # Passwords, as STREAMER_TABLE__KEY variables.
            - secretRef: { name: conformal-streamer, optional: true }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - { name: config, mountPath: /etc/streamer, readOnly: true }
            - { name: scratch, mountPath: /tmp }
          resources: *resources
          securityContext: *restricted
      volumes:
        - name: config
          configMap: { name: conformal-streamer }
        - name: scratch
          emptyDir: {}
