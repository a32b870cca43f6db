{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels: {{- include "corkage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "corkage.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # The probes need no rule: a pod's own node can always reach it.
  ingress:
    - ports: [{port: grpc}, {port: rest}]
      from:
        - podSelector:
            matchLabels:
              {{- include "corkage.releaseLabels" . | nindent 14 }}
              app.kubernetes.io/component: test
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
