# The replicas write its data: the node groups that they have seen, so that a group is still known at zero nodes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "accelgate.name" . }}-groups
  namespace: {{ .Release.Namespace | quote }}
  labels:
    accelgate.io/record: groups
    {{- include "accelgate.labels" . | nindent 4 }}
