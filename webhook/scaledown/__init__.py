"""Whether an accelerator node can go.

`verdicts.judge_nodes` gives each node a `ScaleDownStatus` in three steps:

1. The rules of the node's autoscaler look at the node's own pods and settings. They are in `karpenter` and
   `cluster_autoscaler`, and each models that program.
2. `removal` tries the node's removal in the `Simulation`: its pods need room elsewhere, and its group must stay at
   or above its minimum size.
3. `evidence` weighs what the cluster itself says against that model.

To add a rule that keeps a node up:

1. Yield a `Blocker` from the autoscaler's module. The rules see only idle nodes. A `Node` has all its labels, but only
   the autoscalers' own annotations; `kube/snapshot.py` lists their prefixes.
2. Test its message and fix in tests/test_scan.py, beside `test_a_node_can_hold_itself` or the rules for pods. If
   Karpenter's kwok provider can show it, add a case to tests/autoscaler/test_scan.py too.
3. Add a line to CHANGELOG.md. If users will often meet it, name it under "States" in docs/scan.md.

The savings and eviction then heed the rule too, since they ask whether an emptied node would go. Whether a pod may be
moved by accelgate, or on its advice, is another question, and `protections` answers it.
"""
