version: 1
pools:
  - name: gpu
    accelerator: nvidia
    instanceTypes: [g5.12xlarge]
    labels: {nvidia.com/gpu.present: "true"}
  - name: trainium
    accelerator: neuron
    instanceTypes: [trn1.32xlarge]
    labels: {aws.amazon.com/neuron.present: "true"}
    taints: ["aws.amazon.com/neuron=true:NoSchedule"]
    efa: auto
