{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "accelgate.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: {{ .Values.port }}, protocol: TCP}
      {{- with .Values.networkPolicy.from }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
