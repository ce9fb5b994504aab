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
# No tolerations: it needs both of the pool's.
apiVersion: v1
kind: Pod
metadata:
  name: four-gpus
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {nvidia.com/gpu: 4}
---
apiVersion: v1
kind: Pod
metadata:
  name: one-gpu
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: cpu-task
spec:
  nodeSelector: {flyte.org/node-role: worker}
  tolerations:
    - {key: flyte.org/node-role, operator: Equal, value: worker, effect: NoSchedule}
  containers:
    - name: main
      image: app
