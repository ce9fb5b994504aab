{{- $monitor := include "accelgate.monitor.values" . | fromJson }}
{{- if $monitor.enabled }}
{{- $name := include "accelgate.monitor.name" . }}
{{- $prometheus := $monitor.prometheus | default dict }}
{{- $secret := and $prometheus.url $prometheus.secretName }}
{{- if and $prometheus.url (ne (empty $secret) (empty (or $prometheus.tokenKey $prometheus.caKey))) }}
{{- fail "monitor.prometheus: give secretName together with tokenKey, caKey or both" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "accelgate.monitor.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "accelgate.monitor.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ merge (dict "accelgate.io/prices-checksum" (toJson $monitor.prices | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "accelgate.monitor.serviceAccountName" . | quote }}
      {{- include "accelgate.pod" . | nindent 6 }}
      containers:
        - name: monitor
          {{- include "accelgate.container" . | nindent 10 }}
          args:
            - monitor
            - --in-cluster
            - {{ printf "--host=%s" .Values.host | quote }}
            - --port=8080
            - --tls-port=8443
            - --tls-secret={{ .Release.Namespace }}/{{ include "accelgate.monitor.secretName" . }}
            - --service={{ $name }}
            {{- if not (include "accelgate.trustsLoopback" .) }}
            - --no-trust-loopback
            {{- end }}
            - --interval={{ $monitor.interval }}
            - --startup-time={{ $monitor.startupTime }}
            {{- with and (include "accelgate.isEnabled" .) $monitor.evictAfter }}
            - --evict-after={{ . }}
            {{- end }}
            {{- if $monitor.prices }}
            - --prices=/etc/accelgate/prices/prices.csv
            {{- end }}
            {{- with $monitor.groupBy }}
            - --group-by={{ . }}
            {{- end }}
            {{- with $prometheus.url }}
            - {{ printf "--prometheus=%s" . | quote }}
            - --unused-after={{ $monitor.unusedAfter }}
            {{- end }}
            {{- if and $secret $prometheus.tokenKey }}
            - --prometheus-token-file=/etc/accelgate/prometheus/token
            {{- end }}
            {{- if and $secret $prometheus.caKey }}
            - --prometheus-ca-file=/etc/accelgate/prometheus/ca.crt
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: https, containerPort: 8443}
          # It is ready without the cluster too, or the metric that says so would not be scraped.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $monitor.resources }}
      {{- if or $monitor.prices $secret }}
          volumeMounts:
            {{- if $monitor.prices }}
            - {name: prices, mountPath: /etc/accelgate/prices, readOnly: true}
            {{- end }}
            {{- if $secret }}
            - {name: prometheus, mountPath: /etc/accelgate/prometheus, readOnly: true}
            {{- end }}
      volumes:
        {{- if $monitor.prices }}
        - name: prices
          configMap: {name: {{ $name }}}
        {{- end }}
        {{- if $secret }}
        - name: prometheus
          secret:
            secretName: {{ quote $secret }}
            items:
              {{- with $prometheus.tokenKey }}
              - {key: {{ quote . }}, path: token}
              {{- end }}
              {{- with $prometheus.caKey }}
              - {key: {{ quote . }}, path: ca.crt}
              {{- end }}
        {{- end }}
      {{- end }}
{{- if not $monitor.tlsSecretName }}
---
# The monitor writes its data: a certificate, its key, and the ca.crt that readers verify it with.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "accelgate.monitor.secretName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "accelgate.monitor.labels" . | nindent 4 }}
{{- end }}
{{- if $monitor.prices }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
data:
  {{- if kindIs "string" $monitor.prices }}
  prices.csv: {{ toJson $monitor.prices }}
  {{- else }}
  prices.csv: |
    instance_type,usd_per_hour
    {{- range $type, $price := $monitor.prices }}
    {{ $type | replace "\n" " " }},{{ $price }}
    {{- end }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "accelgate.monitor.selectorLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}  # for kubectl port-forward; other callers get only /healthz
    - {name: https, port: 8443, targetPort: https}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "accelgate.monitor.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8443, protocol: TCP}
      {{- with .Values.networkPolicy.monitorFrom | default .Values.networkPolicy.from }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
