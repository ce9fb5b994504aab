apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: logs
spec:
  selector:
    matchLabels: {app: logs}
  template:
    metadata:
      labels: {app: logs}
    spec:
      tolerations:
        - operator: Exists
      containers:
        - name: main
          image: app
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: workflow-controller
spec:
  replicas: 2
  selector:
    matchLabels: {app: workflow-controller}
  template:
    metadata:
      labels: {app: workflow-controller}
    spec:
      containers:
        - name: main
          image: app
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kserve-controller
spec:
  replicas: 2
  selector:
    matchLabels: {app: kserve-controller}
  template:
    metadata:
      labels: {app: kserve-controller}
    spec:
      containers:
        - name: main
          image: app
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: other-team
spec:
  replicas: 8
  selector:
    matchLabels: {app: other-team}
  template:
    metadata:
      labels: {app: other-team}
    spec:
      containers:
        - name: main
          image: app
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
# The pods that Argo Workflows and KServe create.
apiVersion: v1
kind: Pod
metadata:
  name: argo-train
spec:
  initContainers:
    - name: init
      image: argoexec
  containers:
    - name: wait
      image: argoexec
    - name: main
      image: app
      resources:
        limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: argo-prepare
spec:
  initContainers:
    - name: init
      image: argoexec
  containers:
    - name: wait
      image: argoexec
    - name: main
      image: app
---
apiVersion: v1
kind: Pod
metadata:
  name: predictor
spec:
  containers:
    - name: kserve-container
      image: app
      resources:
        limits: {nvidia.com/gpu: 1}
    - name: queue-proxy
      image: queue
