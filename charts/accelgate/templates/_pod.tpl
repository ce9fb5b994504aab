{{/* What the specs of all our pods share. */}}
{{- define "accelgate.pod" -}}
enableServiceLinks: false  # they would set ACCELGATE_PORT to the Service's address
{{- range $key := list "imagePullSecrets" "tolerations" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
nodeSelector: {{ merge (deepCopy (.Values.nodeSelector | default dict)) (dict "kubernetes.io/os" "linux") | toJson }}
{{- /* The webhook's own namespace is never sent to it, so its pods carry their fence themselves. */}}
affinity: {{ mergeOverwrite (.Files.Get "files/builtin.yaml" | fromYaml).affinity (.Values.affinity | default dict) | toJson }}
{{- /* The defaults of values.yaml, which `helm upgrade --reuse-values` from an older release leaves out. */}}
{{- $restricted := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ .Values.podSecurityContext | default $restricted | toJson }}
{{- end -}}

{{/* What all our containers share. */}}
{{- define "accelgate.container" -}}
{{- $image := .Values.image -}}
image: "{{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
{{- with .Values.extraEnv }}
env: {{ toJson . }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
{{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
securityContext: {{ .Values.securityContext | default $restricted | toJson }}
{{- end -}}

{{/* The policy, for a pod's annotation. Empty if it is too large: a pod's annotations may have 256 KiB in all. */}}
{{- define "accelgate.policyCopy" -}}
{{- $policy := .Values.policy | default dict | toYaml -}}
{{- if lt (len $policy) 200000 }}{{ $policy }}{{ end -}}
{{- end -}}
