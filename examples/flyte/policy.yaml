# Flyte's role label and taint are on the CPU workers too, so they prove nothing about a pod.
version: 1
pools:
  - &gpu
    name: worker-single-gpu
    accelerator: nvidia
    instanceTypes: [g4dn.xlarge]
    labels: {k8s.amazonaws.com/accelerator: nvidia-tesla-t4}
    sharedLabels: {flyte.org/node-role: worker}
    taints: ["nvidia.com/gpu=present:NoSchedule", "flyte.org/node-role=worker:NoSchedule"]
  - <<: *gpu
    name: worker-multi-gpu
    instanceTypes: [g4dn.12xlarge]
