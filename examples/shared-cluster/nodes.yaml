apiVersion: v1
kind: Node
metadata:
  name: cpu-1
  labels:
    node.kubernetes.io/instance-type: m5.4xlarge
    role: cpu
---
apiVersion: v1
kind: Node
metadata:
  name: cpu-2
  labels:
    node.kubernetes.io/instance-type: m5.4xlarge
    role: cpu
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels:
    node.kubernetes.io/instance-type: g5.2xlarge
    role: gpu
status:
  allocatable:
    nvidia.com/gpu: "1"
---
apiVersion: v1
kind: Node
metadata:
  name: gpu-2
  labels:
    node.kubernetes.io/instance-type: g5.2xlarge
    role: gpu
status:
  allocatable:
    nvidia.com/gpu: "1"
