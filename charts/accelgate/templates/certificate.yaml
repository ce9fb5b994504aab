{{- if eq .Values.tls.mode "cert-manager" }}
{{- $name := include "accelgate.name" . }}
{{- if not .Values.tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "accelgate.secretName" . }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ .Values.tls.issuerRef | default (dict "name" $name "kind" "Issuer") | toJson }}
{{- end }}
