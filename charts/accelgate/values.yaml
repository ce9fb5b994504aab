# false is the off switch: the replicas stay, but no pod is sent to them, denied by the backstop or evicted.
# A parent chart may also name it as its `condition`, which leaves the whole chart out.
enabled: true

image:
  # `make release REGISTRY=...` pushes the image, and a chart that names it here.
  repository: accelgate
  tag: ""  # by default, the chart's appVersion
  digest: ""  # sha256:..., which wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The policy file; see docs/policy.md. A bad one fails the upgrade before anything changes.
policy:
  version: 1
  # Draws accelerated pods onto the same nodes, so that the others can empty; see docs/packing.md.
  # packing: true

# namespace: namespaces opt in with the label accelgate.io/mode.
# cluster: a namespace without that label is in defaultMode, and opts out with accelgate.io/mode=off.
scope: namespace
defaultMode: ""  # scope: cluster needs one of audit, warn, redirect and enforce. Start with audit.

# With Ignore, pods are admitted as they are while the webhook is down.
mutating:
  failurePolicy: Ignore
validating:
  failurePolicy: Ignore
timeoutSeconds: 3
# Let the API server skip the webhook for pods that the policy can't act on.
matchConditions: true
# A ValidatingAdmissionPolicy that denies pods aimed at accelerator nodes even with every replica down.
backstop: true
# Write an Event on a workload whose pods are warned about or redirected. It needs to read ReplicaSets and Jobs.
events: true
# Undo a fence that keeps a service down, and add missed tolerations; see docs/rescue.md. It needs rights over pods.
rescue:
  enabled: true
  after: 3m  # how long a pod must have been Unschedulable, with no node on its way

# POST /mutate, the dry run, which anyone who reaches the Service can call, and GET /policy, which needs a login.
dryRunEndpoint: true

# Who may read /policy, and the monitor's /report and /metrics; see docs/security.md.
logins:
  # 127.0.0.1 and ::1 need no login, so kubectl port-forward works. Set it to false in a mesh whose sidecar
  # connects from there. With hostNetwork, the webhook never trusts them.
  trustLoopback: true
  # Subjects to bind to the reader ClusterRole, such as {kind: ServiceAccount, name: prometheus, namespace: monitoring}.
  readers: []
  # A Secret in this namespace whose key `token` the monitor's ServiceMonitor sends. Empty: Prometheus's own token.
  scrapeTokenSecret: ""

tls:
  # self: the replicas share a CA in a Secret and keep caBundle up to date.
  # cert-manager: a Certificate from issuerRef, or else from a CA that the chart has cert-manager make.
  # secret: your own kubernetes.io/tls Secret, with its CA in caBundle.
  mode: self
  caLifetime: 8760h  # these two are for the mode self
  leafLifetime: 24h
  issuerRef: {}
  secretName: ""
  caBundle: ""  # PEM

# The control plane connects to this port on the pod, so the nodes' security group must allow it.
port: 9443
host: "::"  # every IPv6 and IPv4 address, or only IPv4 on a node without IPv6
# For an overlay CNI on EKS, where the control plane can't reach pod addresses. The restricted profile forbids it.
hostNetwork: false
service:
  port: 443

replicaCount: 2
resources:
  requests: {cpu: 100m, memory: 160Mi}
  limits: {memory: 512Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# Merged into the built-in fence, which keeps the pods off accelerator types. Required node affinity replaces it.
affinity: {}
# Replaces the built-in spread of the replicas over nodes and zones.
topologySpreadConstraints: []
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []
# Your keys are merged into these two. Set a key to null to drop it, such as runAsUser on OpenShift.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1  # or give minAvailable, which replaces it
serviceAccount:
  create: true  # with false, the chart still binds its roles to the name
  name: ""  # by default, the Deployment's
  annotations: {}

# These two change the objects' names. The label app.kubernetes.io/name stays.
nameOverride: ""
fullnameOverride: ""
commonLabels: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach the port. Required. Include the control plane's subnets, or no pod is guarded.
  from: []
  # Those that may read the monitor's metrics and report. Empty means the same as `from`.
  monitorFrom: []

# The scan, running all the time; see docs/monitor.md. Its pod shares the webhook's image, host, nodeSelector,
# tolerations, affinity, labels, annotations, extraEnv and security contexts.
monitor:
  enabled: false
  interval: 60s
  # Evict the strays of a node that has been idle this long, such as 30m. Empty: never, and no right to.
  evictAfter: ""
  # How long a node may take to come up, and an evicted pod's replacement to get Ready.
  startupTime: 10m
  # Dollars an hour by instance type, as in {g5.xlarge: 0.63}, or the text of a CSV file.
  # Only the file can tell capacity types and regions apart, with the columns capacity_type and region.
  prices:
  # The label of a pod, or else of its namespace, that names an owner in /report. Empty: the namespace.
  groupBy: ""
  # Where to read device activity and Karpenter's prices.
  # secretName is a Secret in this namespace; the keys say what to use of it.
  prometheus: {url: "", secretName: "", tokenKey: "", caKey: ""}
  # How long a pod's devices must be quiet to count as unused.
  unusedAfter: 2h
  heldAlertAfter: 2h
  # Your own Secret for its TLS port, with tls.crt, tls.key and ca.crt. Empty: it issues a certificate, in any tls.mode.
  tlsSecretName: ""
  serviceAccount: {create: true, name: "", annotations: {}}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
# A ConfigMap with the Grafana dashboard. The label is the one that Grafana's sidecar looks for.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
