{{- if include "accelgate.hasBackstop" . }}
{{- $name := include "accelgate.name" . }}
{{- $unused := ne (include "accelgate.defaultMode" .) "enforce" }}
# Binds the backstop in the namespaces that are in enforce because they have no label. Under any other default it
# stays and selects none, so that a step back from enforce also works where nothing is pruned.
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
    {{- include "accelgate.namespaces" (dict "root" . "unlabelled" true "none" $unused) | nindent 4 }}
{{- end }}
