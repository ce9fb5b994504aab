{{- $monitor := include "accelgate.monitor.values" . | fromJson }}
{{- if $monitor.enabled }}
{{- $name := include "accelgate.monitor.name" . }}
{{- $account := include "accelgate.monitor.serviceAccountName" . }}
{{ include "accelgate.serviceAccount" (dict "root" . "values" $monitor.serviceAccount "name" $account "labels" (include "accelgate.monitor.labels" .)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "accelgate.monitor.clusterMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods, namespaces, persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [karpenter.sh], resources: [nodepools, nodeclaims], verbs: [list, watch]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers], verbs: [list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates, deviceclasses]
    verbs: [list, watch]
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-autoscaler-status], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  # To put an Event on a pod's Deployment.
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  {{- include "accelgate.loginRules" . | nindent 2 }}
  {{- if $monitor.evictAfter }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To try a controller's template as a dry run. RBAC can't say "only as a dry run", so the policy below does.
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get]}
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "accelgate.monitor.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "accelgate.name" . }}, {{ include "accelgate.name" . }}-groups]
    verbs: [get]
  # Its own certificate. It can't read the webhook's Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "accelgate.monitor.secretName" . | quote }}]
    verbs: [get, list, watch{{ if not $monitor.tlsSecretName }}, update{{ end }}]
  {{- if $monitor.evictAfter }}
  # The record of the eviction that is under way. RBAC can't limit a creation to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [accelgate-eviction], verbs: [get, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "accelgate.monitor.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ .Release.Namespace | quote }}}
{{- if $monitor.evictAfter }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "accelgate.monitor.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
  matchConditions:
    - name: the-monitor
      expression: request.userInfo.?username.orValue("") == "system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}"
  validations:
    - expression: request.?dryRun.orValue(false)
      message: accelgate's monitor may create a pod only as a dry run
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "accelgate.monitor.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
