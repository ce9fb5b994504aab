apiVersion: v1
kind: Node
metadata:
  name: cpu-1
  labels:
    node.kubernetes.io/instance-type: m5.large
---
apiVersion: v1
kind: Node
metadata:
  name: spot-1
  labels:
    node.kubernetes.io/instance-type: g4dn.xlarge
    lifecycle: Ec2Spot
    nvidia.com/gpu: "true"
    k8s.amazonaws.com/accelerator: nvidia-tesla
spec:
  taints:
    - {key: nvidia.com/gpu, value: "true", effect: NoSchedule}
status:
  allocatable:
    nvidia.com/gpu: "1"
---
# No device plugin has run on this one.
apiVersion: v1
kind: Node
metadata:
  name: spot-2
  labels:
    node.kubernetes.io/instance-type: g4dn.2xlarge
    lifecycle: Ec2Spot
    nvidia.com/gpu: "true"
    k8s.amazonaws.com/accelerator: nvidia-tesla
spec:
  taints:
    - {key: nvidia.com/gpu, value: "true", effect: NoSchedule}
