{{- /* Reads the policy with the new image before Helm changes anything. The off switch never waits for it. */}}
{{- $policy := include "accelgate.policyCopy" . }}
{{- if and $policy (omit (.Values.policy | default dict) "version") (include "accelgate.isEnabled" .) }}
{{- /* Another name than the webhook's, so that its Service and budget don't select this pod. */}}
{{- $labels := merge (dict "app.kubernetes.io/name" "accelgate-policy") (include "accelgate.labels" . | fromYaml) }}
{{- $failsClosed := has "Fail" (list .Values.mutating.failurePolicy .Values.validating.failurePolicy) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "accelgate.name" . }}-policy
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
  annotations:
    {{- /* A first install may come before the cluster has nodes. It waits only where a bad policy would block pods. */}}
    helm.sh/hook: {{ ternary "pre-install,pre-upgrade" "pre-upgrade" $failsClosed }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600  # a failed one stays this long, for its log
  template:
    metadata:
      labels: {{ merge $labels (.Values.podLabels | default dict) | toJson }}
      {{- /* Annotations are the only files that need no other object. `check` wants some input, and gets an empty Namespace. */}}
      {{- $files := dict "accelgate.io/policy" $policy "accelgate.io/input" "{apiVersion: v1, kind: Namespace, metadata: {name: any}}" }}
      annotations: {{ merge $files (.Values.podAnnotations | default dict) | toJson }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "accelgate.pod" . | nindent 6 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: check
          {{- include "accelgate.container" . | nindent 10 }}
          args: [check, --policy=/values/policy, /values/input]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: values, mountPath: /values, readOnly: true}
      volumes:
        - name: values
          downwardAPI:
            items:
              - {path: policy, fieldRef: {fieldPath: "metadata.annotations['accelgate.io/policy']"}}
              - {path: input, fieldRef: {fieldPath: "metadata.annotations['accelgate.io/input']"}}
{{- end }}
