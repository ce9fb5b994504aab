"""Whether a node can go: the autoscalers' rules, what protects a pod, and where pods could run instead."""
