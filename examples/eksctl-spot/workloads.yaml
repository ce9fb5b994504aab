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
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: main
      image: app
