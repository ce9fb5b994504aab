apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
data:
  policy.yaml: |
    {{- .Values.policy | default dict | toYaml | nindent 4 }}
---
# The replicas write its data: what the policy that each holds needs from the registrations.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "accelgate.name" . }}-board
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "accelgate.labels" . | nindent 4 }}
