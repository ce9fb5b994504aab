"""From eksctl files, Karpenter NodePools and Nodes to the pools of a policy."""
