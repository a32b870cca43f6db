{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (or .targetCPUPercent .targetQueueDepth) }}
{{- fail "autoscaling needs targetCPUPercent or targetQueueDepth" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "corkage.name" $ | quote }}
  labels: {{- include "corkage.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "corkage.name" $ | quote }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- with .targetCPUPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int . }}}
    {{- end }}
    {{- with .targetQueueDepth }}
    - type: Pods
      pods:
        metric: {name: corkage_queue_depth}
        target: {type: AverageValue, averageValue: {{ int . | quote }}}
    {{- end }}
{{- end }}
{{- end }}
