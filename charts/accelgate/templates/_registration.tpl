{{/*
CEL that is true for every pod that the policy could act on. It is empty if that is every pod.
It looks at names only and leaves values to the server, so it errs towards a call.
*/}}
{{- define "accelgate.matchExpression" -}}
{{- $data := include "accelgate.data" . | fromJson -}}
{{- $taintKeys := $data.taintKeys -}}
{{- $labels := concat $data.markerLabels $data.otherLabels $data.hardwareLabels -}}
{{- $untainted := false -}}
{{- range $pool := $data.pools -}}
  {{- $labels = concat $labels (keys ($pool.labels | default dict) | sortAlpha) -}}
  {{- $blocking := list -}}
  {{- range $pool.taints -}}
    {{- $taint := . -}}
    {{- if kindIs "map" . }}{{ $taint = printf "%s:%s" .key .effect }}{{ end -}}
    {{- if not (hasSuffix ":PreferNoSchedule" $taint) }}{{ $blocking = append $blocking (regexFind "^[^=:]+" $taint) }}{{ end -}}
  {{- end -}}
  {{- /* A pod must tolerate all of a pool's taints to drift there, so watching for one is enough. */ -}}
  {{- $watched := false -}}
  {{- range $blocking }}{{ $watched = or $watched (has . $taintKeys) }}{{ end -}}
  {{- if not $blocking -}}
    {{- $untainted = true -}}
  {{- else if not $watched -}}
    {{- $taintKeys = append $taintKeys (first $blocking) -}}
  {{- end -}}
{{- end -}}
{{- if not $untainted -}}
{{- $resource := include "accelgate.pattern" (concat $data.resources $data.otherResources) -}}
{{- $label := include "accelgate.pattern" $labels -}}
{{- $required := "object.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution" -}}
has(object.spec.nodeName) || has(object.spec.resourceClaims)
|| has(object.spec.tolerations) && object.spec.tolerations.exists(t,
  has(t.key) ? t.key in {{ toJson $taintKeys }} : true)
|| [object.spec.containers, has(object.spec.initContainers) ? object.spec.initContainers : []].exists(group,
  group.exists(c, has(c.resources) &&
    [has(c.resources.requests) ? c.resources.requests : {}, has(c.resources.limits) ? c.resources.limits : {}].exists(amounts,
      amounts.exists(name, name.contains('/') && name.matches(r'{{ $resource }}')))))
|| has(object.metadata.annotations) && object.metadata.annotations.exists(key,
  key.startsWith('accelgate.io/') || key in {{ toJson $data.annotations }})
|| has(object.spec.nodeSelector) && object.spec.nodeSelector.exists(key, key.matches(r'{{ $label }}'))
|| has(object.spec.affinity) && has(object.spec.affinity.nodeAffinity) && has({{ $required }})
  && {{ $required }}.nodeSelectorTerms.exists(term,
    has(term.matchFields) || has(term.matchExpressions) && term.matchExpressions.exists(e, e.key.matches(r'{{ $label }}')))
{{- end -}}
{{- end -}}

{{/* All of a registration but its kind and name. Takes `root`, `route` and `failurePolicy`. */}}
{{- define "accelgate.registration" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- $name := include "accelgate.name" $root -}}
{{- $data := include "accelgate.data" $root | fromJson -}}
{{- $excluded := concat (list $root.Release.Namespace) $data.excludedNamespaces (($values.policy | default dict).excludedNamespaces | default list) -}}
{{- $expression := include "accelgate.matchExpression" $root }}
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
    {{- if and $values.matchConditions $expression }}
    matchConditions:
      - name: policy-could-act
        expression: |-
          {{- $expression | nindent 10 }}
    {{- end }}
{{- end }}
{{- end -}}
