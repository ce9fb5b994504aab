apiVersion: v1
kind: Node
metadata:
  name: cpu-1
  labels:
    node.kubernetes.io/instance-type: c5.large
    nodegroup: general
---
apiVersion: v1
kind: Node
metadata:
  name: inference-1
  labels:
    node.kubernetes.io/instance-type: c5.large
    nodegroup: elastic-inference
spec:
  taints:
    - {key: example.com/inference, value: "true", effect: NoSchedule}
