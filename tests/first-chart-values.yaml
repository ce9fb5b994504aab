# The first chart's defaults. `helm upgrade --reuse-values` still hands them to today's templates.
image:
  repository: accelgate
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
policy:
  version: 1
scope: namespace
defaultMode: enforce
mutating:
  failurePolicy: Ignore
validating:
  failurePolicy: Ignore
timeoutSeconds: 3
matchConditions: true
dryRunEndpoint: true
tls:
  mode: self
  caLifetime: 8760h
  leafLifetime: 24h
  issuerRef: {}
  secretName: ""
  caBundle: ""
port: 9443
host: 0.0.0.0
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
podAnnotations: {}
podLabels: {}
extraArgs: []
networkPolicy:
  enabled: false
  from: []
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
