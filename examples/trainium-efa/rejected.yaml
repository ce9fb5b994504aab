apiVersion: v1
kind: Pod
metadata:
  name: selects-neuron
spec:
  nodeSelector: {aws.amazon.com/neuron.present: "true"}
  containers:
    - name: main
      image: app
---
apiVersion: v1
kind: Pod
metadata:
  name: selects-efa
spec:
  nodeSelector: {vpc.amazonaws.com/efa.present: "true"}
  containers:
    - name: main
      image: app
