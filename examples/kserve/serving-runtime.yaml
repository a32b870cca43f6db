# Lets KServe run models on Corkage. Set `image` to where you pushed it.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: corkage
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: openvino}
    - {name: tensorflow, version: "2"}
    - {name: tflite}
    - {name: paddle, version: "2"}
  containers:
    - name: kserve-container
      image: corkage:0.3.0
      args:
        - --model_name={{.Name}}
        - --model_path=/mnt/models
        - --rest_port=8080
        - --port=9000
        - "--rest_bind_address=0.0.0.0,::"
        - "--grpc_bind_address=0.0.0.0,::"
        - --metrics_enable
        - --strict_readiness
        - --drain_seconds=5
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: 250m, memory: 512Mi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
