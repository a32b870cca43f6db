{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels: {{- include "corkage.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ toJson .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "corkage.selector" . | nindent 6 }}
{{- end }}
