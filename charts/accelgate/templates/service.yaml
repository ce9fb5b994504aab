apiVersion: v1
kind: Service
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "accelgate.selectorLabels" . | nindent 4 }}
  ports:
    - {name: https, port: {{ .Values.service.port }}, targetPort: https, protocol: TCP}
