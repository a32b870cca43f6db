{{- range $protocol := list "rest" "grpc" }}
{{- $route := get $.Values.ingress $protocol }}
{{- if $route.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: "{{ include "corkage.name" $ }}-{{ $protocol }}"
  labels: {{- include "corkage.labels" $ | nindent 4 }}
  {{- with $route.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $.Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $route.tlsSecretName }}
  tls:
    - hosts: [{{ quote $route.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $route.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "corkage.name" $ | quote }}
                port: {name: {{ $protocol }}}
{{- end }}
{{- end }}
