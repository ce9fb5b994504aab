# Every key of format version 1. Later releases must open this file unchanged.
version: 1
pools:
  - name: training
    accelerator: nvidia
    instanceTypes: [p5.48xlarge]
    labels: {role: training}
    sharedLabels: {topology.kubernetes.io/zone: us-west-2a}
    taints: ["nvidia.com/gpu=true:NoSchedule"]
    resources: {vpc.amazonaws.com/efa: 31}
    namespaces: [ml-*]
    efa: auto
    hugepages2Mi: 5120Mi
accelerators:
  fpga:
    resources: [example.com/fpga]
    annotations: [example.com/wants-fpga]
    taintKeys: [example.com/fpga]
    markerLabels: [example.com/fpga.present]
    otherLabels: [example.com/fpga.*]
    deviceClasses: [fpga.example.com]
    instanceTypes: [f2.6xlarge]
guard: {aimed: fence, drifting: reject, selfDeclaredExemptions: false}
exemptions:
  - reason: keeps images warm
    namespaces: [platform]
    serviceAccounts: [puller]
    requesters: ["system:serviceaccount:kube-system:*"]
    labels: {app: puller}
excludedNamespaces: [cni]
