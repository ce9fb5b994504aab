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

{{/* The built-in data with the policy's accelerators merged in, as the server merges them. As JSON. */}}
{{- define "accelgate.data" -}}
{{- $data := .Files.Get "files/builtin.yaml" | fromYaml -}}
{{- range $name, $changes := (.Values.policy | default dict).accelerators -}}
  {{- $accelerator := get $data.accelerators $name | default dict -}}
  {{- range $key, $value := $changes -}}
    {{- if kindIs "slice" $value }}{{ $_ := set $accelerator $key $value }}{{ end -}}
  {{- end -}}
  {{- $_ := set $data.accelerators $name $accelerator -}}
{{- end -}}
{{- range $key := list "resources" "annotations" "taintKeys" "markerLabels" "otherLabels" "instanceTypes" -}}
  {{- $all := list -}}
  {{- range $data.accelerators }}{{ $all = concat $all (get . $key | default list) }}{{ end -}}
  {{- $_ := set $data $key ($all | uniq) -}}
{{- end -}}
{{- $_ := set $data "pools" ((.Values.policy | default dict).pools | default list) -}}
{{- toJson $data -}}
{{- end -}}

{{/* A regular expression for a list of names, in which * stands for anything. */}}
{{- define "accelgate.pattern" -}}
{{- $parts := list -}}
{{- range uniq . }}{{ $parts = append $parts (regexQuoteMeta . | replace "\\*" ".*") }}{{ end -}}
^({{ join "|" $parts }})$
{{- end -}}

{{/* The webhook's own namespace is never sent to it, so its pods carry their fence themselves. */}}
{{- define "accelgate.fence" -}}
{{- $data := include "accelgate.data" . | fromJson -}}
{{- $isMarker := include "accelgate.pattern" (concat $data.markerLabels $data.otherLabels) -}}
{{- $absent := $data.markerLabels -}}
{{- $types := $data.instanceTypes -}}
{{- $other := dict -}}
{{- range $pool := $data.pools -}}
  {{- $labelled := false -}}
  {{- range $key, $value := $pool.labels -}}
    {{- $restricted := and $pool.instanceTypes (ne $key "karpenter.sh/nodepool") (regexMatch $data.restrictedLabels $key) -}}
    {{- if not (or $restricted (has $key $data.sharedLabels)) -}}
      {{- $labelled = true -}}
      {{- if regexMatch $isMarker $key -}}
        {{- $absent = append $absent $key -}}
      {{- else -}}
        {{- $_ := set $other $key (append (get $other $key | default list) (toString $value)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- if not $labelled }}{{ $types = concat $types ($pool.instanceTypes | default list) }}{{ end -}}
{{- end -}}
- {key: node.kubernetes.io/instance-type, operator: NotIn, values: {{ uniq $types | toJson }}}
{{- range uniq $absent }}
- {key: {{ quote . }}, operator: DoesNotExist}
{{- end }}
{{- range $key, $values := $other }}
- {key: {{ quote $key }}, operator: NotIn, values: {{ uniq $values | toJson }}}
{{- end }}
{{- end -}}
