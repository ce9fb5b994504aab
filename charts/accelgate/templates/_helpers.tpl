{{- define "accelgate.name" -}}
{{- $chart := .Values.nameOverride | default "accelgate" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $chart) (contains $chart .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "accelgate.selectorLabels" -}}
app.kubernetes.io/name: accelgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Ours win over commonLabels: selectors, the off switch and `accelgate verify` go by them. */}}
{{- define "accelgate.labels" -}}
{{- $own := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{- merge (include "accelgate.selectorLabels" . | fromYaml) $own (.Values.commonLabels | default dict) | toYaml -}}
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

{{- define "accelgate.serviceAccountName" -}}
{{- (.Values.serviceAccount).name | default (include "accelgate.name" .) -}}
{{- end -}}

{{/* Takes `values` (a serviceAccount section), `name`, `labels` and `root`. */}}
{{- define "accelgate.serviceAccount" -}}
{{- if ne (toString (.values).create) "false" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name | quote }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- .labels | nindent 4 }}
  {{- with (.values).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end -}}
{{- end -}}

{{/* These are not empty if on. After `helm upgrade --reuse-values` from a release without it, a key is absent. */}}
{{- define "accelgate.isEnabled" -}}
{{- if ne (toString .Values.enabled) "false" }}true{{ end -}}
{{- end -}}

{{- define "accelgate.hasBackstop" -}}
{{- if ne (toString .Values.backstop) "false" }}true{{ end -}}
{{- end -}}

{{- define "accelgate.writesEvents" -}}
{{- if ne (toString .Values.events) "false" }}true{{ end -}}
{{- end -}}

{{- define "accelgate.rescues" -}}
{{- if ne (toString (.Values.rescue).enabled) "false" }}true{{ end -}}
{{- end -}}
