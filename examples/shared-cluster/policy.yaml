# Many teams share the cluster, and the GPU group has no taint. Declaring it fences every other pod off it.
version: 1
pools:
  - name: gpu
    accelerator: nvidia
    labels: {role: gpu}
