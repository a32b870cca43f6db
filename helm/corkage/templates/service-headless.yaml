# Its name resolves to every ready pod, so that one gRPC channel can balance over them.
apiVersion: v1
kind: Service
metadata:
  name: "{{ include "corkage.name" . }}-headless"
  labels:
    {{- include "corkage.labels" . | nindent 4 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector: {{- include "corkage.selector" . | nindent 4 }}
  ports: {{- include "corkage.servicePorts" . | nindent 4 }}
