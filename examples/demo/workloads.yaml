apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: main
      image: app
      resources:
        requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: tolerates-everything
spec:
  tolerations:
    - operator: Exists
  containers:
    - name: main
      image: app
      resources:
        requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: zero-gpus
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {cpu: 100m, memory: 128Mi, nvidia.com/gpu: 0}
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-job
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {nvidia.com/gpu: 1}
---
# EKS gives this one a toleration for neuroncore, but the taint's key is neuron.
apiVersion: v1
kind: Pod
metadata:
  name: neuron-job
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {aws.amazon.com/neuroncore: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: squatter
spec:
  nodeSelector: {nvidia.com/gpu.present: "true"}
  containers:
    - name: main
      image: app
