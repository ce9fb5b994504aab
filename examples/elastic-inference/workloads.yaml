# `check` and `scan` say that the service is retired.
apiVersion: v1
kind: Pod
metadata:
  name: serving
spec:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: node.kubernetes.io/instance-type, operator: In, values: [c5.large]}
  containers:
    - name: main
      image: tensorflow-inference-eia:1.15.0-cpu
---
apiVersion: v1
kind: Pod
metadata:
  name: by-annotation
  annotations:
    example.com/inference: "true"
spec:
  containers:
    - name: main
      image: tensorflow-inference-eia:1.15.0-cpu
