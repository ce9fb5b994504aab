apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  nodeSelector: {nvidia.com/gpu.present: "true"}
  containers:
    - name: main
      image: app
