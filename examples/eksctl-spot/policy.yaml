# Printed by: accelgate pools examples/eksctl-spot/cluster.yaml
version: 1
pools:
- name: gpu-spot
  accelerator: nvidia
  instanceTypes:
  - g4dn.xlarge
  - g4dn.2xlarge
  labels:
    nvidia.com/gpu: 'true'
  taints:
  - nvidia.com/gpu=true:NoSchedule
