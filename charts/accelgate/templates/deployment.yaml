{{- if and .Values.hostNetwork (eq (int .Values.port) 10250) }}
{{- fail "port: 10250 is the kubelet's, so it can't be used with hostNetwork; choose another" }}
{{- end }}
{{- $name := include "accelgate.name" . }}
{{- $ownCa := eq .Values.tls.mode "self" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "accelgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    # On the host's network, a new replica may need the port that an old one holds.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}}
  selector:
    matchLabels:
      {{- include "accelgate.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "accelgate.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* A replica won't start with a bad policy, so a rollout makes `helm upgrade --wait` fail while the old
      replicas stay. A lone replica on the host's network would be stopped first, so it only reloads. */}}
      {{- $roll := or (not .Values.hostNetwork) (gt (int .Values.replicaCount) 1) }}
      {{- $checksum := dict "accelgate.io/policy-checksum" (ternary (toJson .Values.policy | sha256sum) "" $roll) }}
      annotations: {{ merge $checksum (.Values.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ include "accelgate.serviceAccountName" . | quote }}
      {{- include "accelgate.pod" . | nindent 6 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "accelgate.selectorLabels" $ | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: accelgate
          {{- include "accelgate.container" . | nindent 10 }}
          args:
            - serve
            - {{ printf "--host=%s" .Values.host | quote }}
            - --port={{ .Values.port }}
            - --policy=/etc/accelgate/policy/policy.yaml
            - --in-cluster
            - --namespace={{ .Release.Namespace }}
            - --drain-seconds=5
            - --registration={{ $name }}
            - --board={{ $name }}-board
            {{- if include "accelgate.hasBackstop" . }}
            - --backstop
            {{- end }}
            {{- if include "accelgate.writesEvents" . }}
            - --events
            {{- end }}
            {{- if not .Values.matchConditions }}
            - --no-match-conditions
            {{- end }}
            {{- if $ownCa }}
            - --ca-secret={{ include "accelgate.secretName" . }}
            - --service={{ $name }}
            - --ca-lifetime={{ .Values.tls.caLifetime }}
            - --leaf-lifetime={{ .Values.tls.leafLifetime }}
            {{- else }}
            - --tls-cert=/etc/accelgate/tls/tls.crt
            - --tls-key=/etc/accelgate/tls/tls.key
            {{- end }}
            {{- if not .Values.dryRunEndpoint }}
            - --no-dry-run-route
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: policy, mountPath: /etc/accelgate/policy, readOnly: true}
            {{- if not $ownCa }}
            - {name: tls, mountPath: /etc/accelgate/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: policy
          configMap: {name: {{ $name }}}
        {{- if not $ownCa }}
        - name: tls
          secret: {secretName: {{ include "accelgate.secretName" . }}}
        {{- end }}
