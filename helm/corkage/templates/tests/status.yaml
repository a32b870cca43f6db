# Asks for every model's status through the Service, on both protocols, and fails if a model has.
apiVersion: v1
kind: Pod
metadata:
  name: "{{ include "corkage.name" . }}-test"
  labels:
    {{- include "corkage.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  {{- include "corkage.pod" . | nindent 2 }}
  containers:
    - name: status
      {{- include "corkage.container" . | nindent 6 }}
      {{- $secure := .Values.tls.secretName | empty | ternary "" "s" }}
      command: [sh, -ec, 'for url in $URLS; do corkage status "$url" "$@"; done', status]
      args:
        - --timeout=30
        {{- if .Values.tls.secretName }}
        - --tls_ca=/etc/corkage/tls/ca.crt
        {{- end }}
        {{- if .Values.tls.clientSecretName }}
        - --tls_cert=/etc/corkage/client/tls.crt
        - --tls_key=/etc/corkage/client/tls.key
        {{- end }}
      env:
        - name: URLS
          value: "http{{ $secure }}://{{ include "corkage.host" . }}:8000 grpc{{ $secure }}://{{ include "corkage.host" . }}:9000"
        {{- with .Values.apiKey.secretName }}
        - name: CORKAGE_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: api-key}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 128Mi}
        limits: {cpu: "1", memory: 512Mi}
      {{- if .Values.tls.secretName }}
      volumeMounts:
        - {name: tls, mountPath: /etc/corkage/tls, readOnly: true}
        {{- if .Values.tls.clientSecretName }}
        - {name: client, mountPath: /etc/corkage/client, readOnly: true}
        {{- end }}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote .Values.tls.secretName }}
        items: [{key: ca.crt, path: ca.crt}]
    {{- with .Values.tls.clientSecretName }}
    - name: client
      secret:
        secretName: {{ quote . }}
    {{- end }}
  {{- end }}
