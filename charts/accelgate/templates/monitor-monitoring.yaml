{{- $monitor := include "accelgate.monitor.values" . | fromJson }}
{{- if and $monitor.enabled .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- mergeOverwrite (include "accelgate.monitor.metadata" . | fromYaml) (dict "labels" (.Values.serviceMonitor.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "accelgate.monitor.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      {{- with (.Values.logins).scrapeTokenSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: token}
      {{- else }}
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      {{- end }}
      tlsConfig:
        serverName: {{ include "accelgate.monitor.name" . }}.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ include "accelgate.monitor.secretName" . | quote }}, key: ca.crt}
      honorLabels: true  # `namespace` is the one that holds a node, not the monitor's own
{{- end }}
{{- if and $monitor.enabled .Values.alerts.enabled }}
{{- $own := printf "namespace=%q,service=%q" .Release.Namespace (include "accelgate.monitor.name" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- mergeOverwrite (include "accelgate.monitor.metadata" . | fromYaml) (dict "labels" (.Values.alerts.labels | default dict)) | toYaml | nindent 2 }}
spec:
  groups:
    - name: accelgate-monitor
      rules:
        - alert: AccelgateNodeHeld
          expr: max by (pool) (accelgate_nodes{ {{- $own -}} ,state="held"}) > 0
          for: {{ $monitor.heldAlertAfter }}
          keep_firing_for: 5m
          labels: {severity: warning}
          annotations: {summary: "The pool has long had an idle node that can't be removed. Run accelgate scan."}
        - alert: AccelgateEvictionHalted
          expr: max(accelgate_eviction_halted{ {{- $own -}} }) == 1
          for: 2m
          keep_firing_for: 2m
          labels: {severity: warning}
          annotations:
            summary: "An evicted pod's replacement is overdue, so eviction has stopped. The Event ReplacementStuck has the cause."
        - alert: AccelgateMonitorBlind
          expr: absent(accelgate_monitor_cluster_readable{ {{- $own -}} } == 1)
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "The monitor is down or can't read the cluster, so it counts and evicts nothing."}
{{- end }}
{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "accelgate.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "accelgate.labels" . | fromYaml) ($dashboard.labels | default (dict "grafana_dashboard" "1")) | toJson }}
data:
  accelgate.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
