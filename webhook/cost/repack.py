"""Turns the planned repacks into savings, each with the kubectl steps that carry it out."""

from collections import Counter
from collections.abc import Collection, Iterator

from webhook.capacity.instances import find_instance
from webhook.cost.repack_plan import Repack, RepackPlanner, drained_pods
from webhook.cost.saving import Saving
from webhook.fixes import Fix, advice, on_owner, rolling_owner
from webhook.kube.selectors import ARCH, HOSTNAME
from webhook.kube.snapshot import Node
from webhook.scaledown.further_removals import RemovalSimulation
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.text import counted, listed


def repacks(state: ClusterState, removals: RemovalSimulation, leaving: Collection[str]) -> Iterator[Saving]:
    """Yield one saving for each accelerator, as its moves count on each other.

    The nodes in `leaving` are in other savings, so they are neither emptied nor filled.
    """
    by_accelerator: dict[str, list[AcceleratorNode]] = {}
    for node in state.accelerator_nodes.values():
        by_accelerator.setdefault(node.accelerator.name, []).append(node)

    planner = RepackPlanner(state, removals)
    for nodes in by_accelerator.values():
        # Reserved capacity costs the same when it is idle, so it is as good a target as a busy node.
        in_use = {node.name: node for node in nodes if (node.busy or node.is_prepaid) and node.name not in leaving}
        if planned := planner.plan(list(in_use.values())):
            idle = [node.node for node in nodes if node.name not in in_use]
            yield _saving(planned, planner.would_attract(idle, planned))

    if workloads := sorted(planner.without_architecture):
        message = f"{listed(map(str, workloads), 3)} may fit on less, but could land on another CPU architecture"
        fix = advice(f"Give each a nodeSelector for {ARCH}, and scan again.")
        yield Saving("repack", nodes=[], workloads=workloads, hourly_saving=0, message=message, fix=fix)


def _saving(planned: list[Repack], idle: list[Node]) -> Saving:
    workloads = {pod.workload for repack in planned for pod in drained_pods(repack.source)}
    return Saving(
        code="repack",
        nodes=[repack.source.name for repack in planned],
        workloads=sorted(workloads),
        hourly_saving=sum(repack.hourly_saving for repack in planned),
        message=_message(planned),
        fix=_steps(planned, idle),
    )


def _message(planned: list[Repack]) -> str:
    destinations = []
    if targets := {target.name for repack in planned for target in repack.targets.values()}:
        destinations.append(listed(sorted(targets), 3))
    if new_types := Counter(node.instance.name for repack in planned for node in repack.new_nodes):
        destinations.append(listed(counted(count, f"new {name} node") for name, count in new_types.items()))

    sources = listed([repack.source.name for repack in planned], 3)
    message = f"the pods on {sources} would fit on {' and '.join(destinations)}"
    if any(_changes_the_model(repack) for repack in planned):
        message += ". Some would get another model of device, as nothing in their spec rules that out"
    if any(_moves_to_spot(repack) for repack in planned):
        message += ". Some could get a spot node, which can be interrupted"
    return message


def _moves_to_spot(repack: Repack) -> bool:
    if repack.source.is_spot:
        return False
    has_a_spot_target = any(target.is_spot for target in repack.targets.values())
    return has_a_spot_target or any(node.may_be_spot for node in repack.new_nodes)


def _changes_the_model(repack: Repack) -> bool:
    instances = [find_instance(node.node.instance_type) for node in (repack.source, *repack.targets.values())]
    instances += [node.instance for node in repack.new_nodes]
    return len({instance.model for instance in instances if instance and instance.model}) > 1


def _steps(planned: list[Repack], idle: list[Node]) -> Fix:
    """Return the commands. The idle nodes are closed meanwhile, or a moved pod would keep one of them up."""
    # By a selector, since an idle node may be gone by then.
    hostnames = ",".join(node.labels.get(HOSTNAME, node.name) for node in idle)
    idle_selector = f"--selector={HOSTNAME} in ({hostnames})"

    sources = [f"node/{repack.source.name}" for repack in planned]
    steps = advice("Keep new pods off them:", "kubectl", "cordon", *sources)
    if idle:
        steps += advice("And off the idle nodes, which should go too:", "kubectl", "cordon", idle_selector)
    for repack in planned:
        steps += _drain(repack.source)
    if idle:
        steps += advice("Open the idle nodes that are left:", "kubectl", "uncordon", idle_selector)
    return steps


def _drain(node: AcceleratorNode) -> Fix:
    target = f"node/{node.name}"
    drain = ("kubectl", "drain", target, "--ignore-daemonsets")
    if any("emptyDir" in volume for pod in drained_pods(node) for volume in pod.volumes):
        steps = advice("Move its pods, which restarts them with empty emptyDirs:", *drain, "--delete-emptydir-data")
    else:
        steps = advice("Move its pods, which restarts them:", *drain)

    owners = filter(None, map(rolling_owner, node.users))
    for owner in dict.fromkeys(owners):
        steps += on_owner("Wait until they are Ready:", owner, "rollout", "status")
    if node.nodepool is not None:
        steps += advice("Have Karpenter end the instance:", "kubectl", "delete", target, "--ignore-not-found")
    return steps
