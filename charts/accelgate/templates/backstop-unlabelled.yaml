{{- if and (include "accelgate.hasBackstop" .) (eq (include "accelgate.defaultMode" .) "enforce") }}
{{- $name := include "accelgate.name" . }}
# Binds the backstop in the namespaces that are in enforce because they have no label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-unlabelled
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    {{- include "accelgate.namespaces" (dict "root" . "unlabelled" true) | nindent 4 }}
{{- end }}
