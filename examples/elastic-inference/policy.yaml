# An accelerator with no resource name, on an instance type that CPU groups use too. Pods ask for it by annotation.
version: 1
accelerators:
  inference:
    annotations: [example.com/inference]
pools:
  - name: inference
    accelerator: inference
    instanceTypes: [c5.large]
    labels: {nodegroup: elastic-inference}
    taints: ["example.com/inference=true:NoSchedule"]
