{{- if include "accelgate.hasBackstop" . }}
{{- $name := printf "%s-unseen" (include "accelgate.name" .) }}
{{- $patching := list "enforce" "redirect" "warn" }}
# Denies pods that ask for a device by annotation while no replica answers. The server writes its rules.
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
{{- $bindings := dict $name (dict "root" . "mode" (join ", " $patching)) }}
{{- $unused := not (has (include "accelgate.defaultMode" .) $patching) }}
{{- $_ := set $bindings (printf "%s-unlabelled" $name) (dict "root" . "unlabelled" true "none" $unused) }}
{{- range $binding, $namespaces := $bindings }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $binding }}
  labels:
    {{- include "accelgate.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    {{- include "accelgate.namespaces" $namespaces | nindent 4 }}
{{- end }}
{{- end }}
