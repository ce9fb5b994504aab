"""Finds all the pods of a workload, on any kind of node or on none.

A cluster may have 150,000 pods, so this reads only their packed metadata, and each distinct one only once.
"""

from collections import defaultdict
from functools import lru_cache

import orjson

from webhook.kube.pods import workload_of
from webhook.state.cluster_state import ClusterState
from webhook.state.workload import Workload


def pod_ids_by_workload(state: ClusterState) -> dict[Workload, list[str]]:
    """Return the ids of the pods that have a controller, and are neither ended nor terminating."""
    ids = defaultdict(list)
    for pod_id, summary in state.pod_summaries.items():
        if summary.status.has_ended or summary.status.is_terminating:
            continue
        if workload := _workload(summary.namespace, summary.metadata):
            ids[workload].append(pod_id)
    return ids


@lru_cache(maxsize=4096)
def _workload(namespace: str, packed_metadata: bytes) -> Workload | None:
    kind_and_name = workload_of(orjson.loads(packed_metadata))
    if kind_and_name is None:
        return None
    kind, name = kind_and_name
    return Workload(kind, namespace, name)
