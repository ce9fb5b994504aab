# The built-in accelerators. docs/policy.md explains the keys that a policy can change; the rest are:
#   possibleResources  names that may be its devices too, as a GPU passed through to a VM is named for its model
#   vendor             its rows in the instance table
#   families           patterns for instance types that are newer than the table
#   countAnnotation    the annotation that asks for its first resource
#   plugins            patterns for the name or image of its device plugin
#
# markerLabels go into fences, so none may be in a domain that Karpenter or EKS Auto Mode restricts:
# either would then ignore the whole pod. Such labels belong under otherLabels.
nvidia:
  resources:
    - nvidia.com/gpu
    - nvidia.com/gpu.shared
    - nvidia.com/mig-*
    - nvidia.com/pgpu
    - nvidia.com/gpumem
    - nvidia.com/gpumem-percentage
    - nvidia.com/gpucores
    - volcano.sh/vgpu-*
    - k8s.amazonaws.com/vgpu
  # Windows advertises any vendor's GPU as a DirectX device.
  possibleResources: [nvidia.com/*, directx.microsoft.com/*, microsoft.com/directx]
  annotations: [gpu-fraction, gpu-memory]
  taintKeys: [nvidia.com/gpu]
  markerLabels: [nvidia.com/gpu.present, k8s.amazonaws.com/accelerator, cloud.google.com/gke-accelerator]
  otherLabels:
    - nvidia.com/gpu
    - nvidia.com/gpu.*
    - nvidia.com/mig.*
    - nvidia.com/cuda.*
    - karpenter.k8s.aws/instance-gpu-*
    - eks.amazonaws.com/instance-gpu-*
    - karpenter.azure.com/sku-gpu-*
    - kubernetes.azure.com/accelerator
    - feature.node.kubernetes.io/pci-*10de.present
  deviceClasses: [gpu.nvidia.com, mig.nvidia.com, "*.gpu.nvidia.com"]
  vendor: nvidia
  families: ["p[0-9]*.*", "g[0-9]*.*", "gr[0-9]*.*"]
  countAnnotation: accelgate.io/gpu
  plugins: ["*nvidia*device-plugin*", "*nvdp*device-plugin*", "*hami*device-plugin*", "*volcano*device-plugin*", "*virtual-gpu*plugin*"]
neuron:
  resources: [aws.amazon.com/neuron, aws.amazon.com/neuroncore, aws.amazon.com/neurondevice]
  possibleResources: [aws.amazon.com/neuron*]
  taintKeys: [aws.amazon.com/neuron, aws.amazon.com/neuroncore, aws.amazon.com/neurondevice]
  markerLabels: [aws.amazon.com/neuron.present]
  otherLabels: [karpenter.k8s.aws/instance-accelerator-*, eks.amazonaws.com/instance-accelerator-*]
  deviceClasses: [neuron.aws.com]
  vendor: aws
  families: ["inf[0-9]*.*", "trn[0-9]*.*"]
  countAnnotation: accelgate.io/neuron
  plugins: ["*neuron*device-plugin*"]
amd:
  resources: [amd.com/gpu, amd.com/gpumem, amd.com/gpucores, amd.com/*px_nps*]
  possibleResources: [amd.com/*]
  taintKeys: [amd.com/gpu]
  otherLabels: [amd.com/gpu.*, feature.node.kubernetes.io/amd-gpu]
  deviceClasses: [gpu.amd.com]
  vendor: amd
  plugins: ["*amd*device-plugin*", "*rocm*device-plugin*"]
gaudi:
  resources: [habana.ai/gaudi]
  possibleResources: [habana.ai/*]
  taintKeys: [habana.ai/gaudi]
  vendor: habana
  plugins: ["*habana*device-plugin*"]
tpu:
  resources: [google.com/tpu]
  taintKeys: [google.com/tpu]
  markerLabels: [cloud.google.com/gke-tpu-accelerator]
  otherLabels: [cloud.google.com/gke-tpu-*]
