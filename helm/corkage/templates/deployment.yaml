{{- if and .Values.tls.clientSecretName (not .Values.tls.secretName) }}
{{- fail "tls.clientSecretName needs tls.secretName" }}
{{- end }}
{{- if and .Values.hub.model (or .Values.config .Values.modelsVolume) }}
{{- fail "hub.model cannot be combined with config or modelsVolume; a config can name hf://org/repo as a base_path" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "corkage.name" . | quote }}
  labels: {{- include "corkage.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  # The start, and five minutes for pulling the image.
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  selector:
    matchLabels: {{- include "corkage.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "corkage.selector" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "corkage.pod" . | nindent 6 }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      # The drain, the 25 s that accepted requests get, and time to exit.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      containers:
        - name: corkage
          {{- include "corkage.container" . | nindent 10 }}
          args:
            - --port=9000
            - --rest_port=8000
            - --probe_port=8001
            # The pod's address may be of either family.
            - "--rest_bind_address=0.0.0.0,::"
            - "--grpc_bind_address=0.0.0.0,::"
            - --strict_readiness
            - --drain_seconds={{ int .Values.drainSeconds }}
            - --cache_dir=/opt/cache
            {{- if include "corkage.hasConfig" . }}
            - --config_path=/etc/corkage/config/config.json
            {{- else if .Values.hub.model }}
            - {{ printf "--source_model=%s" .Values.hub.model | quote }}
            {{- with .Values.hub.ggufFilename }}
            - {{ printf "--gguf_filename=%s" . | quote }}
            {{- end }}
            {{- else }}
            - --model_repository_path=/models
            {{- end }}
            {{- /* The server refuses the flag beside a config that has its own settings for metrics. */}}
            {{- if not (hasKey (.Values.config | default dict) "monitoring") }}
            - --metrics_enable
            {{- end }}
            {{- if .Values.apiKey.secretName }}
            - --api_key_file=/etc/corkage/key/api-key
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls_cert=/etc/corkage/tls/tls.crt
            - --tls_key=/etc/corkage/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientSecretName }}
            - --tls_client_ca=/etc/corkage/clients/ca.crt
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- $env := .Values.env | default list }}
          {{- with .Values.hub.tokenSecretName }}
          {{- $env = append $env (dict "name" "HF_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" . "key" "token"))) }}
          {{- end }}
          {{- with $env }}
          env: {{ toJson . }}
          {{- end }}
          {{- range $key := list "envFrom" "resources" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: rest, containerPort: 8000}
            - {name: probes, containerPort: 8001}
          # It waits for readiness, which keeps the liveness probe away while loading holds the interpreter.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add .Values.startupSeconds 1) 2 }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /opt/cache}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/ovms}
            {{- if include "corkage.hasConfig" . }}
            # The whole folder: a file mounted by subPath would never change.
            - {name: config, mountPath: /etc/corkage/config, readOnly: true}
            {{- end }}
            {{- if .Values.modelsVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if .Values.apiKey.secretName }}
            - {name: key, mountPath: /etc/corkage/key, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/corkage/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.clientSecretName }}
            - {name: clients, mountPath: /etc/corkage/clients, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "cache") (.Values.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
        {{- if include "corkage.hasConfig" . }}
        - name: config
          configMap:
            name: {{ include "corkage.name" . | quote }}
        {{- end }}
        {{- with .Values.modelsVolume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- with .Values.apiKey.secretName }}
        - name: key
          secret:
            secretName: {{ quote . }}
            items: [{key: api-key, path: api-key}]
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        {{- end }}
        {{- with .Values.tls.clientSecretName }}
        - name: clients
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
