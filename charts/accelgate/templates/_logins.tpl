{{/* Not empty if on. After `helm upgrade --reuse-values` from a release without logins, the key is absent. */}}
{{- define "accelgate.trustsLoopback" -}}
{{- if ne (toString (.Values.logins).trustLoopback) "false" }}true{{ end -}}
{{- end -}}

{{- define "accelgate.loginRules" -}}
# To check a reader's token.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- end -}}
