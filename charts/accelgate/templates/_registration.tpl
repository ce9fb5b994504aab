{{/* All of a registration but its kind and name. Takes `root`, `route` and `failurePolicy`.
The server adds matchConditions, and in tls.mode self caBundle. */}}
{{- define "accelgate.registration" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- $name := include "accelgate.name" $root -}}
{{- $data := $root.Files.Get "files/builtin.yaml" | fromYaml -}}
{{- $excluded := concat (list $root.Release.Namespace) $data.excludedNamespaces (($values.policy | default dict).excludedNamespaces | default list) }}
  labels:
    {{- include "accelgate.labels" $root | nindent 4 }}
  annotations:
    accelgate.io/tls-secret: {{ include "accelgate.secretName" $root }}
    {{- if eq $values.tls.mode "cert-manager" }}
    cert-manager.io/inject-ca-from: {{ $root.Release.Namespace }}/{{ $name }}
    {{- end }}
webhooks:
{{- range $mode := list "enforce" "warn" "audit" }}
  - name: {{ $mode }}.{{ $.route }}.accelgate.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $.failurePolicy }}
    timeoutSeconds: {{ $values.timeoutSeconds }}
    {{- if eq $.route "mutate" }}
    reinvocationPolicy: IfNeeded
    {{- end }}
    clientConfig:
      service:
        namespace: {{ $root.Release.Namespace | quote }}
        name: {{ $name }}
        port: {{ $values.service.port }}
        path: /{{ $.route }}/{{ $mode }}
      {{- if eq $values.tls.mode "secret" }}
      caBundle: {{ required "tls.caBundle: give your CA in PEM, since tls.mode is secret" $values.tls.caBundle | b64enc }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ uniq $excluded | toJson }}}
        {{- if and (eq $values.scope "cluster") (eq $mode $values.defaultMode) }}
        - {key: accelgate.io/mode, operator: NotIn, values: {{ without (list "enforce" "warn" "audit" "off") $mode | toJson }}}
        {{- else }}
        - {key: accelgate.io/mode, operator: In, values: [{{ $mode }}]}
        {{- end }}
{{- end }}
{{- end -}}
