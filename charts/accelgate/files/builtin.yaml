# Written by `make chart-data` from webhook/policy. Don't edit.
excludedNamespaces:
- kube-system
- calico-system
- tigera-operator
- cilium
- kube-flannel
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions:
        - key: aws.amazon.com/neuron.present
          operator: DoesNotExist
        - key: cloud.google.com/gke-accelerator
          operator: DoesNotExist
        - key: cloud.google.com/gke-tpu-accelerator
          operator: DoesNotExist
        - key: k8s.amazonaws.com/accelerator
          operator: DoesNotExist
        - key: nvidia.com/gpu.present
          operator: DoesNotExist
        - key: node.kubernetes.io/instance-type
          operator: NotIn
          values:
          - dl1.24xlarge
          - g2.2xlarge
          - g2.8xlarge
          - g3.16xlarge
          - g3.4xlarge
          - g3.8xlarge
          - g3s.xlarge
          - g4ad.16xlarge
          - g4ad.2xlarge
          - g4ad.4xlarge
          - g4ad.8xlarge
          - g4ad.xlarge
          - g4dn.12xlarge
          - g4dn.16xlarge
          - g4dn.2xlarge
          - g4dn.4xlarge
          - g4dn.8xlarge
          - g4dn.metal
          - g4dn.xlarge
          - g5.12xlarge
          - g5.16xlarge
          - g5.24xlarge
          - g5.2xlarge
          - g5.48xlarge
          - g5.4xlarge
          - g5.8xlarge
          - g5.xlarge
          - g5g.16xlarge
          - g5g.2xlarge
          - g5g.4xlarge
          - g5g.8xlarge
          - g5g.metal
          - g5g.xlarge
          - g6.12xlarge
          - g6.16xlarge
          - g6.24xlarge
          - g6.2xlarge
          - g6.48xlarge
          - g6.4xlarge
          - g6.8xlarge
          - g6.xlarge
          - g6e.12xlarge
          - g6e.16xlarge
          - g6e.24xlarge
          - g6e.2xlarge
          - g6e.48xlarge
          - g6e.4xlarge
          - g6e.8xlarge
          - g6e.xlarge
          - g6f.2xlarge
          - g6f.4xlarge
          - g6f.large
          - g6f.xlarge
          - g7.12xlarge
          - g7.24xlarge
          - g7.2xlarge
          - g7.48xlarge
          - g7.4xlarge
          - g7.8xlarge
          - g7e.12xlarge
          - g7e.24xlarge
          - g7e.2xlarge
          - g7e.48xlarge
          - g7e.4xlarge
          - g7e.8xlarge
          - gr6.4xlarge
          - gr6.8xlarge
          - gr6f.4xlarge
          - inf1.24xlarge
          - inf1.2xlarge
          - inf1.6xlarge
          - inf1.xlarge
          - inf2.24xlarge
          - inf2.48xlarge
          - inf2.8xlarge
          - inf2.xlarge
          - p2.16xlarge
          - p2.8xlarge
          - p2.xlarge
          - p3.16xlarge
          - p3.2xlarge
          - p3.8xlarge
          - p3dn.24xlarge
          - p4d.24xlarge
          - p4de.24xlarge
          - p5.48xlarge
          - p5.4xlarge
          - p5e.48xlarge
          - p5en.48xlarge
          - p6-b200.48xlarge
          - p6-b300.48xlarge
          - p6e-gb200.36xlarge
          - p6e-gb300.36xlarge
          - trn1.2xlarge
          - trn1.32xlarge
          - trn1n.32xlarge
          - trn2-ac.24xlarge
          - trn2.3xlarge
          - trn2.48xlarge
          - trn2u-ac.24xlarge
          - trn2u.48xlarge
