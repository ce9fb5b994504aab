{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if ne (toString $budget.enabled) "false" }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  {{- if kindIs "invalid" $budget.minAvailable }}
  maxUnavailable: {{ dig "maxUnavailable" 1 $budget | toJson }}
  {{- else }}
  minAvailable: {{ toJson $budget.minAvailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # a broken replica must not hold up a drain
  selector:
    matchLabels:
      {{- include "accelgate.selectorLabels" . | nindent 6 }}
{{- end }}
