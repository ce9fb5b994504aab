{{- if include "accelgate.hasBackstop" . }}
{{- $name := include "accelgate.name" . }}
# Denies pods that are surely aimed at accelerator nodes while no replica answers. The server writes its rules.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
  # A policy must have this or a validation. It adds nothing to the audit log.
  auditAnnotations:
    - {key: unused, valueExpression: "null"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    {{- include "accelgate.namespaces" (dict "root" . "mode" "enforce") | nindent 4 }}
{{- end }}
