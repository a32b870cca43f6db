image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The contents of config.json. Running pods pick up a change without a restart.
# If it is empty, everything in `modelsVolume` is served, or without that the example.
config: {}
# A volume source, mounted read-only at /models. For example: {persistentVolumeClaim: {claimName: models}}
modelsVolume: {}
# One model from the Hugging Face hub, in place of `config` and `modelsVolume`. It is kept in `cacheVolume`.
hub:
  # As in org/repo. The image converts nothing, so the repository has to hold OpenVINO IR, GGUF or ONNX.
  model: ""
  # The file to take, if the repository has several GGUF models.
  ggufFilename: ""
  # A Secret with the entry `token`, for a gated or private repository.
  tokenSecretName: ""
# A volume source for compiled and downloaded models. Default: an emptyDir.
cacheVolume: {}
# Further flags of the server, one word an item.
extraArgs: []
# As in a container. Credentials for a bucket or the hub go here.
env: []
envFrom: []
# Further volumes and their mounts, as in a pod.
extraVolumes: []
extraVolumeMounts: []

apiKey:
  # A Secret with the entry `api-key`.
  secretName: ""
tls:
  # A Secret with `tls.crt` and `tls.key`. `helm test` and the ServiceMonitor also need its issuer in `ca.crt`,
  # and the certificate to hold the name <service>.<namespace>.svc.
  secretName: ""
  # Turns on mutual TLS. A Secret with the clients' authority in `ca.crt`, and in `tls.crt` and `tls.key` the client
  # certificate that `helm test` and the ServiceMonitor show.
  clientSecretName: ""

replicaCount: 1
# For a GPU, add its device plugin's resource, such as `limits: {gpu.intel.com/i915: 1}`.
resources:
  requests:
    cpu: 250m
    memory: 512Mi
# How long a new pod may take to load its models before it is restarted.
startupSeconds: 600
# How long a pod that is told to stop goes on serving, while traffic moves away from it.
drainSeconds: 10
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # A share of the requested CPU; 0 for no such target.
  targetCPUPercent: 75
  # Waiting requests per pod; 0 for no such target. Needs an adapter that serves corkage_queue_depth.
  targetQueueDepth: 0
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}
# Each protocol that has a host gets an Ingress of its own, since controllers are told of gRPC by annotation.
ingress:
  className: ""
  rest:
    host: ""
    annotations: {}
    tlsSecretName: ""
  grpc:
    host: ""
    annotations: {}
    tlsSecretName: ""
serviceMonitor:
  enabled: false
  labels: {}
networkPolicy:
  enabled: false
  # The peers that may call the server; list Prometheus and the ingress controller too. Default: this namespace.
  from:
    - podSelector: {}

# These go into the pod as they are.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 5000
  runAsGroup: 5000
  fsGroup: 5000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
