"""Seeded clusters with Jobs, services of several replicas, strays, several models and spot, and how to build one."""

import copy
import random
from typing import NamedTuple

from devcluster.instance_types import ON_DEMAND, ZONES, catalogue
from devcluster.karpenter import NODE_CLAIMS, NODE_CLASS, NODE_POOLS
from devcluster.objects import apply, pods_in
from tests.autoscaler.builders import FAMILY, GPU_TAINT, ZONE, amd64_pool, deployment, name_of, node_pool
from tests.autoscaler.test_scan import DO_NOT_DISRUPT, NODEPOOL, has_just_these_nodes
from tests.builders import EVERYTHING, GPU, GPU_TOLERATION, need
from webhook.kube.nodepools import CAPACITY_TYPE
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.kube.times import timestamp, written

# Each NodePool's families and capacity types, and how often a node is one of its own.
POOLS = {
    "a10g": (["g5"], ["on-demand"], 7),
    "t4": (["g4dn"], ["on-demand"], 2),
    "any-model": (["g5", "g4dn", "g6"], ["on-demand"], 2),
    "any-capacity": (["g5"], ["spot", "on-demand"], 3),
}
# Under none of these does Karpenter move a running pod by itself.
MOVES_PODS = {"consolidationPolicy": "WhenEmptyOrUnderutilized"}
DISRUPTION = [
    *[{"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s"}] * 2,
    *[MOVES_PODS | {"consolidateAfter": "24h"}] * 2,
    MOVES_PODS | {"consolidateAfter": "Never"},
    MOVES_PODS | {"consolidateAfter": "0s", "budgets": [{"nodes": "0"}]},
]
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
SHARED_MEMORY = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
PROTECTED = {"annotations": {DO_NOT_DISRUPT: "true"}}


class Machine(NamedTuple):
    pool: str
    instance_type: str
    capacity_type: str
    zone: str


class App(NamedTuple):
    name: str
    kind: str
    gpus: int  # 0 for a stray
    extras: dict
    machines: list  # the number of each replica's machine, which a stray doesn't heed

    @property
    def must_not_restart(self):
        return self.kind == "Job" or self.extras in (SCRATCH, PROTECTED)


class Layout(NamedTuple):
    weights: dict
    disruption: dict
    machines: list
    apps: list


def layout_of(seed):
    rng = random.Random(seed)
    weights = {name: rng.randint(1, 10 * often) for name, (_, _, often) in POOLS.items()}
    disruption = {name: rng.choice(DISRUPTION) for name in POOLS}
    services = []
    for number in range(7):
        kind = rng.choice(["Deployment", "StatefulSet"])
        extras = rng.choice([*[{}] * 7, SHARED_MEMORY, SCRATCH, PROTECTED])
        services.append(App(f"service-{number}", kind, rng.choice([1, 1, 1, 2]), extras, []))

    machines, others = [], []
    for number in range(rng.randint(5, 8)):
        [pool] = rng.choices(list(POOLS), [often for _, _, often in POOLS.values()])
        families, capacity_types, _ = POOLS[pool]
        machines.append(Machine(pool, f"{rng.choice(families)}.12xlarge", capacity_types[0], rng.choice(ZONES[:2])))
        [pod_count] = rng.choices([0, 1, 2, 3], [1, 5, 4, 1])
        free = 4
        for position in range(pod_count):
            job = App(f"job-{number}-{position}", "Job", rng.choice([1, 2]), {}, [])
            app = job if rng.random() < 0.2 else rng.choice(services)
            if app.gpus <= free:
                free -= app.gpus
                app.machines.append(number)
            others.append(job)
        if rng.random() < 0.2:
            others.append(App(f"stray-{number}", rng.choice(["Deployment", "Deployment", "Job"]), 0, {}, [number]))
    return Layout(weights, disruption, machines, [app for app in services + others if app.machines])


def catalogue_with_spot():
    """Spot is a hair cheaper, so that Karpenter takes it wherever it may, and the list price still holds."""
    types = catalogue(zones=ZONES[:2])
    for instance_type in types:
        for offering in copy.deepcopy(instance_type["offerings"]):
            offering["Price"] *= 0.999
            offering["Requirements"].remove(ON_DEMAND)
            offering["Requirements"].append(need(CAPACITY_TYPE, "In", "spot"))
            instance_type["offerings"].append(offering)
    return types


def build(cluster, namespace, layout):
    """Launch the machines through Karpenter, and bind each pod to its own while the scheduler is kept off them."""
    plane = cluster.plane
    never = {"consolidateAfter": "Never"}
    pools = [_pool(name, weight=weight, disruption=never) for name, weight in layout.weights.items()]
    cluster.add_pools(amd64_pool(weight=100, disruption=never), *pools)
    for number, machine in enumerate([*layout.machines, Machine("cpu", "m5.4xlarge", "on-demand", ZONES[0])]):
        plane.call("POST", NODE_CLAIMS, _claim(f"{namespace}-{number}", machine))

    def node_names():
        names = {name_of(claim): claim.get("status", {}).get("nodeName") for claim in cluster.items(NODE_CLAIMS)}
        return names if all(names.values()) else None

    node_of = cluster.wait_for(node_names, "the nodes")
    cluster.wait_for(lambda: has_just_these_nodes(cluster, set(node_of.values())), "the nodes to be initialised")

    with cluster.karpenter.paused():
        _set_unschedulable(cluster, True)
        apply(plane, namespace, map(_manifest, layout.apps))
        count = sum(len(app.machines) for app in layout.apps)
        cluster.wait_for(lambda: len(pods_in(plane, namespace)) == count, "the pods")
        places = {app.name: iter(app.machines) for app in layout.apps}
        for pod in pods_in(plane, namespace):
            if pod["metadata"]["labels"]["app"].startswith("stray"):  # it tolerates a cordon, and goes where it likes
                continue
            node = node_of[f"{namespace}-{next(places[pod['metadata']['labels']['app']])}"]
            binding = {"metadata": {"name": name_of(pod)}, "target": {"kind": "Node", "name": node}}
            plane.call("POST", f"/api/v1/namespaces/{namespace}/pods/{name_of(pod)}/binding", binding)
        _set_unschedulable(cluster, False)
        cluster.wait_for(lambda: are_running(cluster, namespace, count), "the pods to run")
    cluster.wait_for(lambda: has_just_these_nodes(cluster, set(node_of.values())), "no other node to be left")
    for name, disruption in layout.disruption.items():
        settings = {"budgets": [{"nodes": "100%"}]} | disruption
        plane.call("PATCH", f"{NODE_POOLS}/{name}", {"spec": {"disruption": settings}})


def are_running(cluster, namespace, count):
    pods = pods_in(cluster.plane, namespace)
    running = [
        pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    ]
    return len(pods) == len(running) == count


def let_a_minute_pass(cluster):
    """Date each node's last pod event back, so that a delay of a minute is over."""
    for claim in cluster.items(NODE_CLAIMS):
        earlier = written(timestamp(claim["metadata"]["creationTimestamp"]) - 60)
        cluster.plane.http.patch(
            f"{NODE_CLAIMS}/{name_of(claim)}/status",
            json={"status": {"lastPodEventTime": earlier}},
            headers={"Content-Type": "application/merge-patch+json"},
        )


def _pool(name, **spec):
    families, capacity_types, _ = POOLS[name]
    pool = node_pool(name, taints=[GPU_TAINT], **spec)
    requirements = [need(FAMILY, "In", *families), need(CAPACITY_TYPE, "In", *capacity_types)]
    pool["spec"]["template"]["spec"]["requirements"] = requirements
    return pool


def _claim(name, machine):
    wanted = {INSTANCE_TYPE: machine.instance_type, CAPACITY_TYPE: machine.capacity_type, ZONE: machine.zone}
    spec = {
        "nodeClassRef": NODE_CLASS,
        "requirements": [need(key, "In", value) for key, value in wanted.items()],
        "taints": [] if machine.pool == "cpu" else [GPU_TAINT],
    }
    metadata = {"name": name, "labels": {NODEPOOL: machine.pool}}
    return {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec}


def _manifest(app):
    limits = {GPU: app.gpus} if app.gpus else None
    tolerations = [GPU_TOLERATION] if app.gpus else EVERYTHING
    made = deployment(app.name, limits, len(app.machines), tolerations=tolerations, **app.extras)
    made["kind"] = app.kind
    if app.kind == "StatefulSet":
        made["spec"] |= {"serviceName": app.name, "podManagementPolicy": "Parallel"}
    if app.kind == "Job":
        template = made["spec"]["template"]
        template["spec"]["restartPolicy"] = "Never"
        made |= {"apiVersion": "batch/v1", "spec": {"backoffLimit": 0, "template": template}}
    return made


def _set_unschedulable(cluster, is_unschedulable):
    for name in cluster.nodes():
        cluster.plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"unschedulable": is_unschedulable}})
