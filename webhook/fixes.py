"""What the scan's rules return, and the steps that fix it. Users' text goes only into a command's words."""

import re
import shlex
from functools import lru_cache
from typing import NamedTuple

from webhook.decision.record import RESCUED
from webhook.decision.result import FENCING_MODES, MODE_LABEL, Code, Verdict
from webhook.kube.device_signs import device_sign
from webhook.state.cluster_state import ClusterState
from webhook.state.kinds import Budget
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import listed

_quoted = lru_cache(maxsize=4096)(shlex.join)  # a workload's pods share their commands

_OBJECT_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_LEFT_UNFENCED = (Code.PINNED, Code.TIED_TO_A_POD, Code.DEVICE_SIGN, Code.NO_SAFE_FENCE, Code.UNBOUND_VOLUME)
_TOWARDS = {
    "audit": "Opt the namespace in, and read in the webhook's log what it would change:",
    "warn": "Then let its authors see the warnings:",
    "enforce": "When none is a surprise, enforce:",
}


class Step(NamedTuple):
    """Something to do. A command is kept as its words, so that it can only be printed quoted."""

    text: str
    words: tuple[str, ...] = ()

    @property
    def command(self) -> str:
        return _quoted(self.words)


Fix = tuple[Step, ...]


def advice(text: str, *command: str) -> Fix:
    return (Step(text, command),)


class Finding(NamedTuple):
    code: str
    node: str | None
    pod: str | None
    workload: Workload | None  # what the finding is grouped under; None for the nodes themselves
    message: str
    fix: Fix
    hourly_cost: float | None = None

    @classmethod
    def on_node(cls, code: str, node: str, message: str, fix: str) -> "Finding":
        return cls(code, node, None, None, message, advice(fix))

    @classmethod
    def on_pod(cls, code: str, pod: Pod, message: str, fix: Fix) -> "Finding":
        return cls(code, pod.node_name or None, pod.id, pod.workload, message, fix)


class Gap(NamedTuple):
    """What the scan could not check."""

    kind: str
    forbidden: bool
    message: str


@lru_cache(maxsize=4096)
def with_flags(fix: Fix, flags: tuple[str, ...]) -> Fix:
    """Its commands with kubectl's flags for the cluster that was read, so that a paste doesn't hit another."""
    return tuple(step._replace(words=(*step.words, *flags)) if step.words else step for step in fix)


def rolling_owner(pod: Pod) -> Workload | None:
    """An ownerReference can say anything, and a name that no object can have names nothing."""
    owner = pod.workload
    return owner if owner.kind in ("Deployment", "StatefulSet") and _OBJECT_NAME.fullmatch(owner.name) else None


@lru_cache(maxsize=4096)
def on_owner(text: str, owner: Workload, *verb: str) -> Fix:
    return advice(text, "kubectl", *verb, "-n", owner.namespace, f"{owner.kind.lower()}/{owner.name}")


def recreate(pod: Pod) -> Fix:
    owner = rolling_owner(pod)
    # A StatefulSet's rollout would wait for ever for a pod that has no node.
    if owner and (pod.node_name or owner.kind == "Deployment"):
        return on_owner("Replace its pods:", owner, "rollout", "restart")
    if not pod.owner:
        text = "Delete the pod, and create it again, since nothing else will:"
    elif pod.node_name and pod.owner.get("kind") not in ("ReplicaSet", "ReplicationController"):
        text = "Let the pod finish. Only if its work may be lost, replace it now:"
    else:
        text = "Replace the pod:"
    return advice(text, "kubectl", "delete", "-n", pod.namespace, f"pod/{pod.name}")


def stop(pod: Pod) -> Fix:
    """Stops the pod's whole workload, in a way that can be undone where there is one."""
    text, workload = "If it isn't needed, save its work and stop it", pod.workload
    if owner := rolling_owner(pod):
        return on_owner(f"{text}, or have the tool that made it do so:", owner, "scale", "--replicas=0")
    if workload.kind == "Job" and _OBJECT_NAME.fullmatch(workload.name):
        return on_owner(f"{text}:", workload, "patch", "--type=merge", '--patch={"spec":{"suspend":true}}')
    if not pod.owner:
        return advice(f"{text}:", "kubectl", "delete", "-n", pod.namespace, f"pod/{pod.name}")
    return advice(f"{text}. Its controller would replace a pod that is only deleted.")


def annotate(pod: Pod, text: str, change: str) -> Fix:
    lasting = ", and change its template to match" if pod.owner else ""
    return advice(
        f"{text}{lasting}:", "kubectl", "annotate", "-n", pod.namespace, f"pod/{pod.name}", "--overwrite", change
    )


def unannotate_node(name: str, key: str) -> Fix:
    return advice("Remove the annotation:", "kubectl", "annotate", f"node/{name}", f"{key}-")


def loosen(budget: Budget, namespace: str) -> Fix:
    return advice("Add a replica, or loosen the budget:", "kubectl", "edit", "-n", namespace, f"pdb/{budget.name}")


def opt_in(namespace: str, state: ClusterState, up_to: str = "enforce") -> Fix:
    """A mode at a time, from the one that the namespace is in."""
    install = advice("Install accelgate.") if state.is_not_installed else ()
    return install + _modes_between(namespace, state.mode_of(namespace), up_to)


@lru_cache(maxsize=4096)
def _modes_between(namespace: str, mode: str | None, last: str) -> Fix:
    if mode in FENCING_MODES:
        return ()
    target, steps = f"namespace/{namespace}", list(_TOWARDS)
    look = advice(
        "See its namespace's mode, and skip the steps that it is past:", "kubectl", "get", target, "-L", MODE_LABEL
    )
    return (look if mode is None else ()) + tuple(
        Step(_TOWARDS[step], ("kubectl", "label", target, f"{MODE_LABEL}={step}", "--overwrite"))
        for step in steps[steps.index(mode) + 1 if mode in steps else 0 : steps.index(last) + 1]
    )


def move_off(pod: Pod, state: ClusterState) -> tuple[str, Fix]:
    """What admission would do with a stray's replacement, and how to get it off the node."""
    verdict, reasons, _ = pod.replacement.decision
    if verdict is Verdict.UNKNOWN:
        return f"judged when it is created: {reasons[-1].cause}", ()
    if verdict is Verdict.EXEMPT:
        fix = "If it doesn't belong here, narrow its tolerations or give it a nodeSelector for CPU nodes."
        return f"exempt: {reasons[-1].cause}", advice(fix)
    if verdict is Verdict.ACCELERATED:
        return "sent to accelerator nodes, as it claims admin access to their devices", advice("Run it as a DaemonSet.")
    if sign := device_sign(pod.spec):
        fix = "If it uses the device, have it request one. If not, take that out."
        return f"judged as one that needs no device, though it has {sign.what}", advice(fix)
    enforce = opt_in(pod.namespace, state) + recreate(pod)
    if verdict is Verdict.REJECTED:
        causes = "; ".join(f"{reason.field}: {reason.cause}" for reason in reasons)
        text = f"Correct {listed((reason.field for reason in reasons), 20)}"
        owner = rolling_owner(pod)
        edit = on_owner(f"{text} in its template:", owner, "edit") if owner else advice(f"{text} where it is defined.")
        return f"rejected in enforce mode: {causes}", edit + enforce
    lacks_cpu_nodes = [reason for reason in reasons if reason.code is Code.NO_CPU_NODES]
    add_nodes = advice("Add CPU nodes that fit it.") if lacks_cpu_nodes else ()
    if pod.replacement.is_softly_fenced:
        if state.unread_volume_kinds(pod):
            return "fenced in enforce mode, firmly or softly: that depends on its volumes, which were not read", enforce
        outcome = f"only softly fenced, and may land on an accelerator node again: {pod.replacement.doubt}"
        return outcome, advice("Add CPU nodes that meet that need, or take the need out of its template.") + enforce
    if verdict.is_fenced and RESCUED in pod.record:
        enforce = advice("It was rescued when no CPU node could be had. First see that one can be now.") + enforce
    if verdict is Verdict.FENCED:
        return "fenced off accelerator nodes in enforce mode", add_nodes + enforce
    if verdict is Verdict.REDIRECTED:
        return "redirected to CPU nodes", enforce
    if left := [reason for reason in reasons if reason.code in _LEFT_UNFENCED]:
        return f"untouched: {left[0].cause}", advice(left[0].fix)
    if lacks_cpu_nodes:
        return f"untouched: {lacks_cpu_nodes[0].cause}", add_nodes + enforce
    if pod.tolerations.stopped_by(state.nodes[pod.node_name].lasting_taints):
        return "untouched, as the node's taint keeps it off", recreate(pod)
    taint = advice("Taint the node's group, or declare it as a pool with its real taints.")
    return "untouched, because the policy doesn't know that it can reach this node", taint + enforce


def fix_text(fix: Fix) -> str:
    """A command has its line to itself."""
    return "\n".join(line for step in fix for line in (step.text, step.command) if line)
