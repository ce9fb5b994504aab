"""Whether an accelerator node can go.

`verdicts.judge_nodes` gives each node a `ScaleDownStatus` in two steps:

1. The rules of the node's autoscaler look at the node's own pods and settings. They are in `karpenter` and
   `cluster_autoscaler`, and each models that program.
2. `removal` tries the node's removal in the `Simulation`: its pods need room elsewhere, and its group must stay at
   or above its minimum size.

To add a rule that keeps a node up, yield a `Blocker` from the autoscaler's module, and add a row to
tests/test_scan_states.py and to the table in docs/scan.md. `protections` is for another question: which pods
accelgate itself won't evict, or advise a user to drain.
"""
