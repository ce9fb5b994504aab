{{- $name := printf "%s-reader" (include "accelgate.name" .) }}
# Whoever has this role can read every tenant's namespaces, workloads and costs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
rules:
  - {nonResourceURLs: [/policy, /report, /metrics], verbs: [get]}
{{- with (.Values.logins).readers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "accelgate.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  {{- range . }}
  - {{ merge (dict) . (ternary (dict) (dict "apiGroup" "rbac.authorization.k8s.io") (eq .kind "ServiceAccount")) | toJson }}
  {{- end }}
{{- end }}
