# Two Trainium nodes for multi-node training. A pod that takes a whole node gets its EFA interfaces.
version: 1
pools:
  - name: trainium
    accelerator: neuron
    instanceTypes: [trn1.32xlarge]
    labels:
      aws.amazon.com/neuron.present: "true"
      vpc.amazonaws.com/efa.present: "true"
    taints: ["aws.amazon.com/neuron=true:NoSchedule"]
    efa: auto
