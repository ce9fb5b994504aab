"""Clusters for the tests of the scan and the monitor."""

import copy
import itertools
import json
from datetime import UTC, datetime

from tests.builders import DEFAULT, GPU, GPU_TOLERATION, PRESENT, families, node, nodepool, owned_by, pod, workload
from webhook.capacity.prices import load_prices
from webhook.documents.objects import Object
from webhook.scan.report import build_report
from webhook.scan.report_json import report_json
from webhook.state.cluster_state import ClusterState
from webhook.state.collect import collect_dump

NOW, OLD, JUST_NOW = datetime(2026, 1, 2, tzinfo=UTC).timestamp(), "2026-01-01T00:00:00Z", "2026-01-01T23:58:00Z"
TAINT = f"{GPU}=true:NoSchedule"
KARPENTER = {"karpenter.sh/nodepool": "gpu", "karpenter.sh/initialized": "true"}
SAFE, DO_NOT_DISRUPT = "cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"
CPU = node("cpu", "m5.large")
PRICES, _NUMBERS = load_prices(), itertools.count()


def gpu_node(labels=None, taints=(TAINT,), devices=4, created=OLD, name="gpu", **metadata):
    return node(
        name,
        "g5.12xlarge",
        {PRESENT: "true", **(labels or {})},
        taints,
        {GPU: devices},
        creationTimestamp=created,
        **metadata,
    )


def running(limits=None, owner="ReplicaSet", annotations=None, namespace="team", created=OLD, phase="Running", **spec):
    """A pod with a name of its own. It runs on the node "gpu", unless `nodeName` says otherwise."""
    metadata = {
        "name": f"p-{next(_NUMBERS)}",
        "namespace": namespace,
        "creationTimestamp": created,
        "labels": {"app": "a"},
        **(owned_by(owner) if owner else {}),
    }
    return pod(limits, annotations=annotations, metadata=metadata, **{"nodeName": "gpu", **spec}) | {
        "status": {"phase": phase, "startTime": created}
    }


def budget(allowed, name="b", namespace="team"):
    return {
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": "a"}}},
        "status": {"disruptionsAllowed": allowed},
    }


def plugin(name="nvidia-device-plugin", **spec):
    return workload(
        "DaemonSet", pod(**{"tolerations": [GPU_TOLERATION], "nodeSelector": {PRESENT: "true"}, **spec}), name
    )


def status(*groups, namespace="kube-system"):
    """cluster-autoscaler's, with each group's name, size and minimum."""
    listed = [{"name": name, "health": {"cloudProviderTarget": size, "minSize": least}} for name, size, least in groups]
    metadata = {"name": "cluster-autoscaler-status", "namespace": namespace}
    return {"kind": "ConfigMap", "metadata": metadata, "data": {"status": json.dumps({"nodeGroups": listed})}}


# Without the status, nothing shows that cluster-autoscaler would remove a node.
GROUP, AUTOSCALER = {"eks.amazonaws.com/nodegroup": "gpu"}, status(("gpu", 9, 0))


def state_of(*objects, rules=DEFAULT, now=NOW, memory=None):
    dump = [Object("dump", 1, copy.deepcopy(each)) for each in objects]
    return ClusterState(collect_dump("dump", dump, lambda *_: None), rules, PRICES, now, memory=memory)


def scan(*objects, rules=DEFAULT):
    return report_json(build_report(state_of(*objects, rules=rules), "test"))


def found(code, *objects, **more):
    """The scan's findings that have this code."""
    return [each for each in scan(*objects, **more)["findings"] if each["code"] == code]


def gpu_nodepool(**spec):
    return nodepool("gpu", families("g5"), taints=[TAINT], **spec)


def namespace_in(mode, name="team"):
    return {"kind": "Namespace", "metadata": {"name": name, "labels": {"accelgate.io/mode": mode} if mode else {}}}


def states(*objects, **more):
    """Each accelerator node's state, by its name."""
    return {row["name"]: row["state"] for row in scan(*objects, **more)["nodes"]}
