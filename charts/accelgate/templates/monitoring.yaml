{{- $name := include "accelgate.name" . }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- mergeOverwrite (include "accelgate.metadata" . | fromYaml) (dict "labels" (.Values.serviceMonitor.labels | default dict)) | toYaml | nindent 2 }}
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
{{- /* A failed call is in the first metric with failurePolicy Ignore, and in the second with Fail. Our denials are no_error. */}}
{{- $failed := `{__name__=~"apiserver_admission_webhook_(fail_open|rejection)_count",name=~".+[.]accelgate[.]io",error_type!="no_error"}` }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- mergeOverwrite (include "accelgate.metadata" . | fromYaml) (dict "labels" (.Values.alerts.labels | default dict)) | toYaml | nindent 2 }}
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
          # A series begins with its first failure, which increase() can't see. One that only missed a scrape isn't new.
          expr: |-
            sum(
              increase({{ $failed }}[30m]) > 0
              or (
                {{ $failed }} > 0
                unless {{ $failed }} offset 30m
                unless on (job, instance) up offset 30m == 0
              )
            )
          for: 2m
          labels: {severity: warning}
          annotations: {summary: "The API server can't call the webhook. Run accelgate verify."}
        - alert: AccelgateErrors
          # Twice or more. increase() extrapolates, so that once is a little over 1.
          expr: increase(accelgate_errors_total{ {{- $own -}} ,kind=~"internal|certificate|registration|rescue"}[40m]) > 1.5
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
          annotations: {summary: "The policy file is bad, so the last good one is in use. Run accelgate verify."}
        - alert: AccelgateSnapshotStale
          {{- $both := printf "namespace=%q,service=~%q" .Release.Namespace (printf "%s|%s" $name (include "accelgate.monitor.name" .)) }}
          # A watch that fails again and again may still hear something in between.
          expr: |-
            accelgate_watch_age_seconds{ {{- $both -}} } > 180
            or increase(accelgate_watch_errors_total{ {{- $both -}} }[5m]) > 10
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "A replica or the monitor has lost its watch of a resource. Its log says why."}
        - alert: AccelgateFencedPodsStuck
          expr: max(accelgate_stuck_pods{ {{- $own -}} ,fence="firm"}) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "Pods that are fenced off accelerator nodes find no CPU node. See the Events PodStuck."}
        - alert: AccelgatePodsRescued
          expr: sum(increase(accelgate_rescues_total{ {{- $own -}} ,action="replaced"}[30m])) > 0
          labels: {severity: info}
          annotations: {summary: "A service found no CPU node, and may now run on accelerator nodes. See the Events PodRescued."}
        - alert: AccelgateRescueUnable
          expr: max(accelgate_rescue_ready{ {{- $own -}} }) == 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "No replica can rescue a stuck pod. Run accelgate verify."}
        - alert: AccelgateUndeclaredPools
          expr: max(accelgate_undeclared_pools{ {{- $own -}} }) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "The cluster has an accelerator pool or taint that the policy lacks. accelgate verify names it."}
{{- end }}
