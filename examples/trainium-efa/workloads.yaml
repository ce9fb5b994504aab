apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: neuron-device-plugin
spec:
  selector:
    matchLabels: {app: neuron-device-plugin}
  template:
    metadata:
      labels: {app: neuron-device-plugin}
    spec:
      nodeSelector: {aws.amazon.com/neuron.present: "true"}
      tolerations:
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: app
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aws-efa-k8s-device-plugin
spec:
  selector:
    matchLabels: {app: aws-efa-k8s-device-plugin}
  template:
    metadata:
      labels: {app: aws-efa-k8s-device-plugin}
    spec:
      nodeSelector: {vpc.amazonaws.com/efa.present: "true"}
      tolerations:
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: app
---
# Gets all 8 EFA interfaces.
apiVersion: v1
kind: Pod
metadata:
  name: whole-node
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {aws.amazon.com/neuron: 16}
---
apiVersion: v1
kind: Pod
metadata:
  name: one-device
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {aws.amazon.com/neuron: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: two-cores
spec:
  containers:
    - name: main
      image: app
      resources:
        limits: {aws.amazon.com/neuroncore: 2}
