apiVersion: v1
kind: Node
metadata:
  name: cpu
  labels:
    node.kubernetes.io/instance-type: m5.4xlarge
---
apiVersion: v1
kind: Node
metadata:
  name: gpu
  labels:
    node.kubernetes.io/instance-type: g5.12xlarge
    eks.amazonaws.com/nodegroup: gpu
    nvidia.com/gpu.present: "true"
status:
  allocatable:
    nvidia.com/gpu: "4"
---
apiVersion: v1
kind: Node
metadata:
  name: trainium
  labels:
    node.kubernetes.io/instance-type: trn1.32xlarge
    eks.amazonaws.com/nodegroup: trainium
    aws.amazon.com/neuron.present: "true"
    vpc.amazonaws.com/efa.present: "true"
spec:
  taints:
    - {key: aws.amazon.com/neuron, value: "true", effect: NoSchedule}
status:
  allocatable:
    aws.amazon.com/neuron: "16"
    aws.amazon.com/neuroncore: "32"
    vpc.amazonaws.com/efa: "8"
