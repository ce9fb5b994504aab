{{- /* Another name than the webhook's, so that its Service and budget don't select this pod. */}}
{{- define "accelgate.policyCheck.labels" -}}
{{- merge (dict "app.kubernetes.io/name" "accelgate-policy") (include "accelgate.labels" . | fromYaml) | toJson -}}
{{- end -}}

{{- define "accelgate.policyCheck.pod" -}}
metadata:
  labels: {{ merge (include "accelgate.policyCheck.labels" . | fromJson) (.Values.podLabels | default dict) | toJson }}
  {{- /* Annotations are the only files that need no other object. `check` wants some input, and gets an empty Namespace. */}}
  {{- $files := dict "accelgate.io/policy" (include "accelgate.policyCopy" .) "accelgate.io/input" "{apiVersion: v1, kind: Namespace, metadata: {name: any}}" }}
  annotations: {{ merge $files (.Values.podAnnotations | default dict) | toJson }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "accelgate.pod" . | nindent 2 }}
  {{- with .Values.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  containers:
    - name: check
      {{- include "accelgate.container" . | nindent 6 }}
      args: [check, --policy=/values/policy, /values/input]
      resources: {{ toJson .Values.resources }}
      volumeMounts:
        - {name: values, mountPath: /values, readOnly: true}
  volumes:
    - name: values
      downwardAPI:
        items:
          - {path: policy, fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['accelgate.io/policy']"}}
          - {path: input, fieldRef: {apiVersion: v1, fieldPath: "metadata.annotations['accelgate.io/input']"}}
{{- end -}}

{{- /* Reads the policy with the new image before Helm changes anything. The off switch never waits for it. */}}
{{- if and (include "accelgate.policyCopy" .) (omit (.Values.policy | default dict) "version") (include "accelgate.isEnabled" .) }}
{{- $pod := include "accelgate.policyCheck.pod" . }}
{{- $failsClosed := has "Fail" (list .Values.mutating.failurePolicy .Values.validating.failurePolicy) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod can't be changed, and `kubectl apply` doesn't delete a hook first. So each pod gets its own Job. */}}
  name: {{ include "accelgate.name" . | trunc 47 | trimSuffix "-" }}-policy-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "accelgate.policyCheck.labels" . }}
  annotations:
    {{- /* A first install may come before the cluster has nodes. It waits only where a bad policy would block pods. */}}
    helm.sh/hook: {{ ternary "pre-install,pre-upgrade" "pre-upgrade" $failsClosed }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600  # a failed one stays this long, for its log
  template:
    {{- $pod | nindent 4 }}
{{- end }}
