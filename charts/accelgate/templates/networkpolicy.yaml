{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.networkPolicy.from }}
{{- fail "networkPolicy.from: list who may reach the webhook, since an empty list would let everyone in. Give the control plane's subnets, as in [{ipBlock: {cidr: 10.0.0.0/28}}], and your Prometheus" }}
{{- end }}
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
      from: {{ toJson .Values.networkPolicy.from }}
{{- end }}
