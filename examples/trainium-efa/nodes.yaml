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
  name: trainium-1
  labels:
    node.kubernetes.io/instance-type: trn1.32xlarge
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
---
apiVersion: v1
kind: Node
metadata:
  name: trainium-2
  labels:
    node.kubernetes.io/instance-type: trn1.32xlarge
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
