# An unmanaged spot group. Its tags declare one of its three labels, and the taint tag is malformed.
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata:
  name: spot
  region: us-west-2
nodeGroups:
  - name: general
    instanceType: m5.large
  - name: gpu-spot
    minSize: 0
    maxSize: 4
    instancesDistribution:
      instanceTypes: [g4dn.xlarge, g4dn.2xlarge]
      onDemandPercentageAboveBaseCapacity: 0
    labels:
      lifecycle: Ec2Spot
      nvidia.com/gpu: "true"
      k8s.amazonaws.com/accelerator: nvidia-tesla
    taints:
      nvidia.com/gpu: "true:NoSchedule"
    tags:
      k8s.io/cluster-autoscaler/node-template/label/nvidia.com/gpu: "true"
      k8s.io/cluster-autoscaler/node-template/taint/dedicated: nvidia.com/gpu=true
