{{/* Short enough for the longest suffix, and starting with a letter, as a Service's name must. */}}
{{- define "corkage.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) -}}
{{- $name = printf "%s-%s" .Chart.Name $name -}}
{{- else if not (contains .Chart.Name $name) -}}
{{- $name = printf "%s-%s" $name .Chart.Name -}}
{{- end -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "corkage.host" -}}
{{ include "corkage.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "corkage.releaseLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "corkage.selector" -}}
{{ include "corkage.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "corkage.labels" -}}
{{ include "corkage.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "corkage.container" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "corkage.pod" -}}
automountServiceAccountToken: false
# Their variables could collide with the server's, which also start with CORKAGE_.
enableServiceLinks: false
{{- with .Values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- end }}
{{- range $key := list "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "corkage.servicePorts" -}}
- name: grpc
  port: 9000
  targetPort: grpc
  appProtocol: {{ if .Values.tls.secretName }}https{{ else }}kubernetes.io/h2c{{ end }}
- name: rest
  port: 8000
  targetPort: rest
  appProtocol: {{ if .Values.tls.secretName }}https{{ else }}http{{ end }}
{{- end }}

{{/* Empty, and so false, when the volume is served as a repository or the model comes from the hub. */}}
{{- define "corkage.hasConfig" -}}
{{ if or .Values.config (not (or .Values.modelsVolume .Values.hub.model)) }}true{{ end }}
{{- end }}
