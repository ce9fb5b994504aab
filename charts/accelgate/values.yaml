image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: accelgate
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The policy file; see docs/policy.md. A change rolls the replicas, and a bad one fails the rollout.
policy:
  version: 1

# namespace: namespaces opt in with the label accelgate.io/mode.
# cluster: a namespace without that label is in defaultMode, and opts out with accelgate.io/mode=off.
scope: namespace
defaultMode: enforce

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

# POST /mutate, the dry run, and GET /policy. Anyone who can reach the Service can call them.
dryRunEndpoint: true

tls:
  # self: the replicas share a CA in a Secret and keep caBundle up to date.
  # cert-manager: a Certificate from issuerRef, or a self-signed one.
  # secret: your own kubernetes.io/tls Secret, with its CA in caBundle.
  mode: self
  caLifetime: 8760h
  leafLifetime: 24h
  issuerRef: {}
  secretName: ""
  caBundle: ""  # PEM

# The control plane connects to this port on the pod, so the nodes' security group must allow it.
port: 9443
host: 0.0.0.0  # "::" in an IPv6 cluster
# For an overlay CNI on EKS, where the control plane can't reach pod addresses. The restricted profile forbids it.
hostNetwork: false
service:
  port: 443

replicaCount: 2
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# Merged into the built-in fence, which keeps the pods off accelerator types. Required node affinity replaces it.
affinity: {}
podAnnotations: {}
podLabels: {}
extraArgs: []

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach the port. Empty allows any. Include the control plane's subnets.
  from: []
# The scan, running all the time; see docs/monitor.md. It shares image, host, nodeSelector, tolerations and affinity.
monitor:
  enabled: false
  interval: 60s
  # Evict the strays of a node that has been idle this long, such as 30m. Empty: never, and no right to.
  evictAfter: ""
  # Dollars an hour by instance type, as in {g5.xlarge: 0.63}, or the text of a CSV file.
  prices:
  heldAlertAfter: 2h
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
