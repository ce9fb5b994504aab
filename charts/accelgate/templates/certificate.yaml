{{- if eq .Values.tls.mode "cert-manager" }}
{{- $name := include "accelgate.name" . }}
{{- /* Not "-ca", which is the Secret of tls.mode self and outlives a change of mode. */}}
{{- $issuer := printf "%s-issuer" $name }}
{{- if not .Values.tls.issuerRef }}
# Signs only the CA below.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $issuer }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: accelgate issuer
  secretName: {{ $issuer }}
  # A renewed CA keeps its name and key, so the old and the new one each vouch for what the other signed.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  # Ten years. The renewed CA reaches caBundle with the next serving certificate, and has a year to do so.
  duration: 87600h0m0s
  renewBefore: 8760h0m0s
  issuerRef: {name: {{ $name }}, kind: Issuer, group: cert-manager.io}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $issuer }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
spec:
  ca: {secretName: {{ $issuer }}}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "accelgate.secretName" . }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ .Values.tls.issuerRef | default (dict "name" $issuer "kind" "Issuer" "group" "cert-manager.io") | toJson }}
{{- end }}
