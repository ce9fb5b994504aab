{{- $name := include "accelgate.name" . }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "accelgate.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      # The expiry metrics must arrive when the certificate is bad, too. The scrape carries no credentials.
      tlsConfig: {insecureSkipVerify: true}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- $own := printf "namespace=%q,service=%q" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
    {{- with .Values.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: accelgate
      rules:
        - alert: AccelgateDown
          expr: absent(up{ {{- $own -}} } == 1)
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "No replica is up, so pods are admitted unjudged or not at all."}
        - alert: AccelgateCallsFail
          expr: sum(increase(apiserver_admission_webhook_fail_open_count{name=~".*accelgate.io"}[10m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "The API server can't call the webhook. Run accelgate verify."}
        - alert: AccelgateErrors
          expr: increase(accelgate_errors_total{ {{- $own -}} ,kind=~"internal|certificate|registration"}[10m]) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "A replica keeps failing. Its log says why."}
        - alert: AccelgateCertificateEnding
          expr: accelgate_certificate_expiry_timestamp_seconds{ {{- $own -}} } - time() < 4 * 3600
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "The serving certificate ends within four hours."}
        - alert: AccelgatePolicyInvalid
          expr: accelgate_policy_file_valid{ {{- $own -}} } == 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "The policy file is bad. New replicas will not start until it is fixed."}
        - alert: AccelgateSnapshotStale
          expr: accelgate_snapshot_age_seconds{ {{- $own -}} } > 600
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "A replica has lost its node watch."}
{{- end }}
