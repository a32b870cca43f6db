{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels: {{ merge (include "corkage.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "corkage.selector" . | nindent 6 }}
  endpoints:
    - port: rest
      path: /metrics
      {{- with .Values.apiKey.secretName }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: api-key}
      {{- end }}
      {{- with .Values.tls.secretName }}
      scheme: https
      tlsConfig:
        # Prometheus calls each pod by its address, which no certificate holds.
        serverName: {{ include "corkage.host" $ | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- with $.Values.tls.clientSecretName }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
