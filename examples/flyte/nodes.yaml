apiVersion: v1
kind: Node
metadata:
  name: cpu-system
  labels:
    node.kubernetes.io/instance-type: m5.large
---
apiVersion: v1
kind: Node
metadata:
  name: cpu-worker
  labels:
    node.kubernetes.io/instance-type: t3.large
    flyte.org/node-role: worker
spec:
  taints:
    - {key: flyte.org/node-role, value: worker, effect: NoSchedule}
---
apiVersion: v1
kind: Node
metadata:
  name: cpu-worker-large
  labels:
    node.kubernetes.io/instance-type: t3.2xlarge
    flyte.org/node-role: worker
spec:
  taints:
    - {key: flyte.org/node-role, value: worker, effect: NoSchedule}
---
apiVersion: v1
kind: Node
metadata:
  name: worker-single-gpu
  labels:
    node.kubernetes.io/instance-type: g4dn.xlarge
    flyte.org/node-role: worker
    k8s.amazonaws.com/accelerator: nvidia-tesla-t4
spec:
  taints:
    - {key: flyte.org/node-role, value: worker, effect: NoSchedule}
    - {key: nvidia.com/gpu, value: present, effect: NoSchedule}
status:
  allocatable:
    nvidia.com/gpu: "1"
---
apiVersion: v1
kind: Node
metadata:
  name: worker-multi-gpu
  labels:
    node.kubernetes.io/instance-type: g4dn.12xlarge
    flyte.org/node-role: worker
    k8s.amazonaws.com/accelerator: nvidia-tesla-t4
spec:
  taints:
    - {key: flyte.org/node-role, value: worker, effect: NoSchedule}
    - {key: nvidia.com/gpu, value: present, effect: NoSchedule}
status:
  allocatable:
    nvidia.com/gpu: "4"
