{{- if include "corkage.hasConfig" . }}
{{- $iris := dict "config" (dict "name" "iris" "base_path" "/usr/share/corkage/examples/iris.onnx") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels: {{- include "corkage.labels" . | nindent 4 }}
data:
  config.json: {{ .Values.config | default (dict "model_config_list" (list $iris)) | toPrettyJson | quote }}
{{- end }}
