{{- if and .Values.hostNetwork (eq (int .Values.port) 10250) }}
{{- fail "port: 10250 is the kubelet's, so it can't be used with hostNetwork; choose another" }}
{{- end }}
{{- $name := include "accelgate.name" . }}
{{- $ownCa := eq .Values.tls.mode "self" }}
{{- /* A changed policy rolls the replicas, and each carries the one that it was rolled out with. If the ConfigMap's is
bad, a new replica won't start, and an old one that restarts falls back on its own. A lone replica on the host's network
would have to stop before another starts, so it only reloads. */}}
{{- $policy := dict "accelgate.io/policy-checksum" "" }}
{{- if or (not .Values.hostNetwork) (gt (int .Values.replicaCount) 1) }}
{{- $_ := set $policy "accelgate.io/policy-checksum" (toJson .Values.policy | sha256sum) }}
{{- $_ := set $policy "accelgate.io/policy" (include "accelgate.policyCopy" .) }}
{{- end }}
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
      annotations: {{ merge $policy (.Values.podAnnotations | default dict) | toJson }}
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
            - --fallback-policy=/etc/accelgate/rolled-out/policy.yaml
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
            {{- if include "accelgate.rescues" . }}
            - --rescue-after={{ (.Values.rescue).after | default "3m" }}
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
            {{- /* On the host's network, loopback is shared with the node and its other such pods. */}}
            {{- if or .Values.hostNetwork (not (include "accelgate.trustsLoopback" .)) }}
            - --no-trust-loopback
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
            - {name: rolled-out, mountPath: /etc/accelgate/rolled-out, readOnly: true}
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
        - name: rolled-out
          downwardAPI:
            items:
              - {path: policy.yaml, fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['accelgate.io/policy']"}}
