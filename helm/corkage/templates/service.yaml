apiVersion: v1
kind: Service
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels:
    {{- include "corkage.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "corkage.selector" . | nindent 4 }}
  ports: {{- include "corkage.servicePorts" . | nindent 4 }}
