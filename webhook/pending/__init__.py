"""Why a pod has no node, for `accelgate explain`, the `pending-pod` finding and the monitor's Events.

`diagnosis.cause_of` wraps the pod in a `PendingPod`, and tries the rules in `rules.RULES` from top to bottom. The first
rule that returns a `Cause` wins. A `PendingPod` has all the evidence: what the scheduler and the autoscaler said, and
how the pod fits each node and node template.

To add a cause:

1. If it shows in the text of the scheduler or an autoscaler, parse that into a field in `scheduler_message.py` or
   `autoscaler_message.py`.
2. Write a function from `PendingPod` to `Cause | None`, in the module of `rules/` that has its subject.
3. Put it into `RULES`, in `rules/__init__.py`, above the more general causes.
4. Add a case to `tests/test_explain.py`.

The scan judges like pods once. If the rule reads something in which the pods of one workload can differ, add that to
`diagnosis._cache_key`. A rule runs once for each workload, so it takes what it needs of all nodes, pods or Events from
an index in `lookups.py`.
"""
