{{/* After `helm upgrade --reuse-values` from a release without the monitor, its keys are absent. */}}
{{- define "accelgate.monitor.values" -}}
{{- $resources := dict "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "512Mi") -}}
{{- $defaults := dict "interval" "60s" "startupTime" "10m" "unusedAfter" "2h" "heldAlertAfter" "2h" "resources" $resources -}}
{{- merge (deepCopy (.Values.monitor | default dict)) $defaults | toJson -}}
{{- end -}}

{{- define "accelgate.monitor.name" -}}
{{- include "accelgate.name" . | trunc 55 | trimSuffix "-" }}-monitor
{{- end -}}

{{- define "accelgate.monitor.secretName" -}}
{{- $name := (.Values.monitor).tlsSecretName | default (printf "%s-tls" (include "accelgate.monitor.name" .)) -}}
{{- if eq $name (include "accelgate.secretName" .) -}}
{{- fail "monitor.tlsSecretName: the monitor must not hold the webhook's key; give it a Secret of its own" -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "accelgate.monitor.serviceAccountName" -}}
{{- ((.Values.monitor).serviceAccount).name | default (include "accelgate.monitor.name" .) -}}
{{- end -}}

{{/* Another name than the webhook's, so that its Service, budget and Deployment don't select these pods. */}}
{{- define "accelgate.monitor.selectorLabels" -}}
app.kubernetes.io/name: accelgate-monitor
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "accelgate.monitor.labels" -}}
{{- merge (include "accelgate.monitor.selectorLabels" . | fromYaml) (include "accelgate.labels" . | fromYaml) | toYaml -}}
{{- end -}}

{{- define "accelgate.monitor.clusterMetadata" -}}
name: {{ include "accelgate.monitor.name" . }}
labels:
  {{- include "accelgate.monitor.labels" . | nindent 2 }}
{{- end -}}

{{- define "accelgate.monitor.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
{{ include "accelgate.monitor.clusterMetadata" . }}
{{- end -}}
