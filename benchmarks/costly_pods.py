"""The CPU time of the costliest reviews that we can think of, with 100 NodePools and 5,000 nodes."""

import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson

from benchmarks.common import print_table
from benchmarks.discovery import NODES, synthetic_pool_node
from benchmarks.workloads import nodepools_over_every_type
from webhook.errors import InputError
from webhook.kube import Json
from webhook.kube.selectors import HOSTNAME, INSTANCE_TYPE, PREFERRED, REQUIRED, ZONE
from webhook.kube.snapshot import Snapshot
from webhook.policy.model import Policy, with_discovery
from webhook.server.admission import admit
from webhook.server.state import State

SIZES = {"400 bytes": 400, "100 KB": 100_000, "3 MiB": 3 * 2**20}  # the last is all that the API server takes
MIXTURES = 12
_AWS = "karpenter.k8s.aws/instance-"
_SMALL = {"name": "main", "image": "app"}
# Each kind of pod takes another way through the decision.
_KINDS: dict[str, tuple[str, Json]] = {
    "GPU": ("enforce", {"containers": [_SMALL | {"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}),
    "fenced": ("enforce", {"tolerations": [{"operator": "Exists"}]}),
    "redirected": ("redirect", {"tolerations": [{"operator": "Exists"}], "nodeSelector": {f"{_AWS}category": "g"}}),
}

Part = Callable[[range], Json]  # the part of a pod's spec that has this many of something


def _need(key: str, operator: str, *values: object) -> Json:
    return {"key": key, "operator": operator, "values": list(map(str, values))}


def _terms(terms: list[list[Json]]) -> Json:
    required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
    return {"affinity": {"nodeAffinity": {REQUIRED: required}}}


def _few_terms(numbers: range, need: Callable[[int], Json]) -> Json:
    """As many terms as a fence is still added to."""
    return _terms([list(map(need, numbers[start::100])) for start in numbers[:100]])


def _pod_term(key: str) -> Json:
    return {"topologyKey": key, "labelSelector": {}}


def _spread(key: str) -> Json:
    return _pod_term(key) | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}


def _preference(number: int) -> Json:
    return {"weight": 1, "preference": {"matchExpressions": [_need(f"k{number}", "Exists")]}}


def _sidecar(number: int, resource: str) -> Json:
    return {"name": f"c{number}", "image": "a", "restartPolicy": "Always", "resources": {"limits": {resource: "1"}}}


PARTS: dict[str, Part] = {
    "terms on memory": lambda ns: _terms([[_need(f"{_AWS}memory", "Gt", 9_000_000 + n)] for n in ns]),
    "100 terms on memory": lambda ns: _few_terms(ns, lambda n: _need(f"{_AWS}memory", "Gt", 9_000_000 + n)),
    "bounds on GPUs": lambda ns: _terms([[_need(f"{_AWS}gpu-count", "Lt", 9 + n) for n in ns]]),
    "labels of its own": lambda ns: _terms([[_need(f"k{n}", "In", "v") for n in ns]]),
    "labels that it avoids": lambda ns: _few_terms(ns, lambda n: _need(f"k{n}", "NotIn", "v")),
    "a long selector": lambda ns: {"nodeSelector": {f"k{n}": "v" for n in ns}},
    "a selector and terms": lambda ns: PARTS["a long selector"](ns) | PARTS["labels that it avoids"](ns),
    "device labels": lambda ns: _terms([[_need(f"nvidia.com/gpu.k{n}", "Exists") for n in ns]]),
    "types in a list": lambda ns: _terms([[_need(INSTANCE_TYPE, "In", *(f"g{n}.large" for n in ns))]]),
    "types in terms": lambda ns: _terms([[_need(INSTANCE_TYPE, "In", f"m{n}.large")] for n in ns]),
    "types that it avoids": lambda ns: _terms([[_need(INSTANCE_TYPE, "NotIn", f"m{n}.large") for n in ns]]),
    "hosts in a list": lambda ns: _terms([[_need(HOSTNAME, "In", *(f"node-{n}" for n in ns))]]),
    "GPU hosts in a list": lambda ns: _terms([[_need(HOSTNAME, "In", *(f"node-{5 * n}" for n in ns))]]),
    "hosts in terms": lambda ns: _few_terms(ns, lambda n: _need(HOSTNAME, "In", f"node-{n % NODES}")),
    "NodePools": lambda ns: _few_terms(ns, lambda n: _need("karpenter.sh/nodepool", "In", f"gpu-{n % 50}")),
    "zones": lambda ns: _few_terms(ns, lambda n: _need(ZONE, "In", f"us-east-{n}a")),
    # These stay just within what admission works through.
    "few hosts": lambda ns: PARTS["variables"](ns) | PARTS["hosts in terms"](ns[:80]),
    "few types": lambda ns: PARTS["variables"](ns) | PARTS["types in a list"](ns[:2_400]),
    "few bounds": lambda ns: PARTS["variables"](ns) | PARTS["bounds on GPUs"](ns[:220]),
    "few terms": lambda ns: PARTS["variables"](ns) | PARTS["terms on memory"](ns[:100]),
    "few zones": lambda ns: PARTS["variables"](ns) | PARTS["zones"](ns[:100]),
    "few keys": lambda ns: PARTS["variables"](ns) | PARTS["anti-affinity"](ns[:500]),
    "preferences": lambda ns: {"affinity": {"nodeAffinity": {PREFERRED: list(map(_preference, ns))}}},
    "anti-affinity": lambda ns: {"affinity": {"podAntiAffinity": {REQUIRED: [_pod_term(f"k{n}") for n in ns]}}},
    "spreads": lambda ns: {"topologySpreadConstraints": [_spread(f"k{n}") for n in ns]},
    "a spread over types": lambda ns: PARTS["variables"](ns) | {"topologySpreadConstraints": [_spread(INSTANCE_TYPE)]},
    "tolerations": lambda ns: {"tolerations": [{"key": f"k{n}", "operator": "Exists"} for n in ns]},
    "bounded tolerations": lambda ns: {"tolerations": [{"key": "k", "operator": "Gt", "value": str(n)} for n in ns]},
    "containers": lambda ns: {"initContainers": [_sidecar(n, "cpu") for n in ns]},
    "containers with GPUs": lambda ns: {"initContainers": [_sidecar(n, "nvidia.com/gpu") for n in ns]},
    "resources": lambda ns: {"initContainers": [_SMALL | {"resources": {"limits": {f"a.b/r{n}": "1" for n in ns}}}]},
    "MIG profiles": lambda ns: {
        "initContainers": [_SMALL | {"resources": {"limits": {f"nvidia.com/mig-{n}": "1" for n in ns}}}]
    },
    "variables": lambda ns: {"initContainers": [_SMALL | {"env": [{"name": f"V{n}"} for n in ns]}]},
    "volumes": lambda ns: {"volumes": [{"name": f"v{n}", "persistentVolumeClaim": {"claimName": f"c{n}"}} for n in ns]},
    "DRA claims": lambda ns: {"resourceClaims": [{"name": f"c{n}", "resourceClaimName": f"c{n}"} for n in ns]},
}


def _merged(one: object, other: object) -> object:
    if isinstance(one, dict) and isinstance(other, dict):
        return one | {key: _merged(one.get(key), value) for key, value in other.items()}
    return [*one, *other] if isinstance(one, list) and isinstance(other, list) else other


def _mixture(parts: list[Part]) -> Part:
    def mixed(numbers: range) -> Json:
        spec: object = {}
        for part in parts:
            spec = _merged(spec, part(numbers))
        return dict(spec)  # type: ignore[call-overload,no-any-return]

    return mixed


def _filling(part: Part, size: int) -> Json:
    """Return the part with nearly as many items as fit in this many bytes."""
    count = 20
    for _ in range(3):
        count = max(1, int(count * 0.97 * size / len(orjson.dumps(part(range(count))))))
    return part(range(count))


def _state(*, at_their_limits: bool) -> State:
    snapshot = Snapshot()
    for nodepool in nodepools_over_every_type(100):
        if at_their_limits:
            nodepool["spec"]["limits"], nodepool["status"] = {"cpu": "1000"}, {"resources": {"cpu": "1000"}}
        snapshot.put("NodePool", nodepool)
    for number in range(NODES):
        snapshot.put("Node", synthetic_pool_node(number))
    return State(with_discovery(Policy(), snapshot), snapshot)


def _cpu_seconds(state: State, mode: str, spec: object) -> float:
    request = {"uid": "u", "operation": "CREATE", "namespace": "team", "dryRun": True, "object": {"spec": spec}}
    body = orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    # No verdict is remembered from an earlier pod. What a policy works out for all pods is.
    state.policy.likely_pools.clear()
    started = time.process_time()
    try:
        admit(state, "mutate", mode, body)
    except InputError as error:
        print(f"refused: {error}")
    return time.process_time() - started


def _parts() -> Iterator[tuple[str, Part]]:
    yield from PARTS.items()
    dice = random.Random(0)
    for _ in range(MIXTURES):
        names = dice.sample(sorted(PARTS), 3)
        yield " + ".join(names), _mixture([PARTS[name] for name in names])


def run(_folder: Path) -> None:
    states = [_state(at_their_limits=full) for full in (False, True)]
    for state, (mode, spec) in itertools.product(states, _KINDS.values()):
        _cpu_seconds(state, mode, {"containers": [_SMALL]} | spec)
    gc.freeze()  # as the server does
    gc.set_threshold(10_000)

    rows = []
    for label, size in SIZES.items():
        costs = []
        for name, part in _parts():
            filling = _filling(part, size)
            for state, (kind, (mode, base)) in itertools.product(states, _KINDS.items()):
                filled = _merged({"containers": [_SMALL]} | base, filling)
                costs.append((_cpu_seconds(state, mode, filled), f"{name}, {kind}"))
        costs.sort()
        (median, _), (most, costliest) = costs[len(costs) // 2], costs[-1]
        rows.append([label, len(costs), f"{1000 * median:.0f}", f"{1000 * most:.0f}", costliest])
    print_table("CPU time of a review, in ms", ["pod", "reviews", "median", "most", "the costliest pod"], rows)
