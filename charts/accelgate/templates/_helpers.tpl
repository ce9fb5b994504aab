{{- define "accelgate.name" -}}
{{- ternary .Release.Name (printf "%s-accelgate" .Release.Name) (contains "accelgate" .Release.Name) | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "accelgate.selectorLabels" -}}
app.kubernetes.io/name: accelgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "accelgate.labels" -}}
{{ include "accelgate.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "accelgate.metadata" -}}
name: {{ include "accelgate.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "accelgate.labels" . | nindent 2 }}
{{- end -}}

{{- define "accelgate.secretName" -}}
{{- if eq .Values.tls.mode "secret" -}}
{{- required "tls.secretName: name your Secret, since tls.mode is secret" .Values.tls.secretName -}}
{{- else -}}
{{- include "accelgate.name" . }}-{{ ternary "ca" "tls" (eq .Values.tls.mode "self") -}}
{{- end -}}
{{- end -}}

{{/* The webhook's own namespace is never sent to it, so its pods carry their fence themselves. */}}
{{- define "accelgate.affinity" -}}
{{- mergeOverwrite (.Files.Get "files/builtin.yaml" | fromYaml).affinity (.Values.affinity | default dict) | toJson -}}
{{- end -}}

{{/* Not empty if it is on. After `helm upgrade --reuse-values` from a release without it, the key is absent. */}}
{{- define "accelgate.hasBackstop" -}}
{{- if ne (toString .Values.backstop) "false" }}true{{ end -}}
{{- end -}}
