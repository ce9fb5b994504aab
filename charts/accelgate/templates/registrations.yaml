apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # These run in name order, and one that skipped a pod is not called again. Going last sees a GPU that another adds.
  name: zz-{{ include "accelgate.name" . }}
  {{- include "accelgate.registration" (dict "root" . "route" "mutate" "failurePolicy" .Values.mutating.failurePolicy) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "accelgate.name" . }}
  {{- include "accelgate.registration" (dict "root" . "route" "validate" "failurePolicy" .Values.validating.failurePolicy) }}
