apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # a broken replica must not hold up a drain
  selector:
    matchLabels:
      {{- include "accelgate.selectorLabels" . | nindent 6 }}
