"""What the scan's rules return, and the kubectl steps that fix it.

A `Finding` carries a `Fix`, which is a tuple of steps, so fixes can be joined with `+`. A step is a sentence, and
perhaps a command. Users' text goes only into a command's words, which are quoted when they are printed. The pods of one
workload share their steps, so the functions that build those are cached.
"""

import re
import shlex
from functools import lru_cache
from typing import NamedTuple

from webhook.decision.record import RESCUED
from webhook.decision.result import FENCING_MODES, MODE_LABEL, Code, Decision, Verdict
from webhook.kube.device_signs import device_sign
from webhook.state.cluster_state import ClusterState
from webhook.state.kinds import Budget
from webhook.state.pod import Pod
from webhook.state.workload import Workload
from webhook.text import listed

_shell_quoted = lru_cache(maxsize=4096)(shlex.join)

# An ownerReference can say anything, and a name that no object can have names nothing.
_OBJECT_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")
_LEFT_UNFENCED = (Code.PINNED, Code.TIED_TO_A_POD, Code.DEVICE_SIGN, Code.NO_SAFE_FENCE, Code.UNBOUND_VOLUME)
# The modes that a namespace goes through, in order.
_TEXT_BY_MODE = {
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
        return _shell_quoted(self.words)


Fix = tuple[Step, ...]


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
        return cls(code=code, node=node, pod=None, workload=None, message=message, fix=advice(fix))

    @classmethod
    def on_pod(cls, code: str, pod: Pod, message: str, fix: Fix) -> "Finding":
        return cls(code=code, node=pod.node_name or None, pod=pod.id, workload=pod.workload, message=message, fix=fix)


class Gap(NamedTuple):
    """What the scan could not check."""

    kind: str
    forbidden: bool
    message: str


def advice(text: str, *command: str) -> Fix:
    """Return a fix of one step."""
    return (Step(text, command),)


@lru_cache(maxsize=4096)
def with_flags(fix: Fix, flags: tuple[str, ...]) -> Fix:
    """Add kubectl's flags for the cluster that was read to each command, so that a paste doesn't hit another."""
    steps = []
    for step in fix:
        if step.words:
            steps.append(Step(step.text, step.words + flags))
        else:
            steps.append(step)
    return tuple(steps)


def fix_text(fix: Fix) -> str:
    """Return the fix as plain text, in which a command has its line to itself."""
    lines = []
    for step in fix:
        if step.text:
            lines.append(step.text)
        if step.words:
            lines.append(step.command)
    return "\n".join(lines)


# Steps on a pod, its workload or its node


def rolling_owner(pod: Pod) -> Workload | None:
    """Return the pod's Deployment or StatefulSet, which kubectl can restart and scale."""
    workload = pod.workload
    if workload.kind in ("Deployment", "StatefulSet") and _OBJECT_NAME.fullmatch(workload.name):
        return workload
    return None


@lru_cache(maxsize=4096)
def on_owner(text: str, owner: Workload, *verb: str) -> Fix:
    """Return a step that runs this kubectl verb on the workload."""
    return advice(text, "kubectl", *verb, "-n", owner.namespace, f"{owner.kind.lower()}/{owner.name}")


def recreate(pod: Pod) -> Fix:
    """Return the step that replaces the pod, so that it goes through admission again."""
    owner = rolling_owner(pod)
    # A StatefulSet's rollout would wait for ever for a pod that has no node.
    if owner and (pod.node_name or owner.kind == "Deployment"):
        return on_owner("Replace its pods:", owner, "rollout", "restart")
    if not pod.owner:
        return _delete(pod, "Delete the pod, and create it again, since nothing else will:")
    if pod.node_name and pod.owner.get("kind") not in ("ReplicaSet", "ReplicationController"):
        return _delete(pod, "Let the pod finish. Only if its work may be lost, replace it now:")
    return _delete(pod, "Replace the pod:")


def stop(pod: Pod) -> Fix:
    """Return the step that stops the pod's whole workload, in a way that can be undone where there is one."""
    text = "If it isn't needed, save its work and stop it"
    if owner := rolling_owner(pod):
        return on_owner(f"{text}, or have the tool that made it do so:", owner, "scale", "--replicas=0")
    workload = pod.workload
    if workload.kind == "Job" and _OBJECT_NAME.fullmatch(workload.name):
        return on_owner(f"{text}:", workload, "patch", "--type=merge", '--patch={"spec":{"suspend":true}}')
    if not pod.owner:
        return _delete(pod, f"{text}:")
    return advice(f"{text}. Its controller would replace a pod that is only deleted.")


def _delete(pod: Pod, text: str) -> Fix:
    return advice(text, "kubectl", "delete", "-n", pod.namespace, f"pod/{pod.name}")


def annotate(pod: Pod, text: str, change: str) -> Fix:
    """Return the step that changes an annotation of the pod. `change` is KEY=VALUE, or KEY- to remove it."""
    if pod.owner:
        text += ", and change its template to match"
    return advice(f"{text}:", "kubectl", "annotate", "-n", pod.namespace, f"pod/{pod.name}", "--overwrite", change)


def unannotate_node(name: str, key: str) -> Fix:
    return advice("Remove the annotation:", "kubectl", "annotate", f"node/{name}", f"{key}-")


def loosen(budget: Budget, namespace: str) -> Fix:
    return advice("Add a replica, or loosen the budget:", "kubectl", "edit", "-n", namespace, f"pdb/{budget.name}")


# Steps on a namespace


def opt_in(namespace: str, state: ClusterState, up_to: str = "enforce") -> Fix:
    """Return the steps that take the namespace from its mode to `up_to`, a mode at a time."""
    steps = _mode_steps(namespace, state.mode_of(namespace), up_to)
    if state.is_not_installed:
        return advice("Install accelgate.") + steps
    return steps


@lru_cache(maxsize=4096)
def _mode_steps(namespace: str, current_mode: str | None, last_mode: str) -> Fix:
    """Return a step for each mode after the current one, which is None if the namespace wasn't seen."""
    if current_mode in FENCING_MODES:
        return ()
    modes = list(_TEXT_BY_MODE)
    first = modes.index(current_mode) + 1 if current_mode in modes else 0
    last = modes.index(last_mode)

    target = f"namespace/{namespace}"
    fix: Fix = ()
    if current_mode is None:
        text = "See its namespace's mode, and skip the steps that it is past:"
        fix += advice(text, "kubectl", "get", target, "-L", MODE_LABEL)
    for mode in modes[first : last + 1]:
        fix += advice(_TEXT_BY_MODE[mode], "kubectl", "label", target, f"{MODE_LABEL}={mode}", "--overwrite")
    return fix


# Getting a stray off its node


class MoveOff(NamedTuple):
    outcome: str  # what admission would do with the stray's replacement, such as "redirected to CPU nodes"
    fix: Fix


def move_off(pod: Pod, state: ClusterState) -> MoveOff:
    """Return what admission would do with a stray's replacement, and how to get the stray off its node."""
    replacement = pod.replacement
    decision = replacement.decision
    if decision.verdict is Verdict.UNKNOWN:
        return MoveOff(f"judged when it is created: {decision.reasons[-1].cause}", fix=())
    if decision.verdict is Verdict.EXEMPT:
        fix = advice("If it doesn't belong here, narrow its tolerations or give it a nodeSelector for CPU nodes.")
        return MoveOff(f"exempt: {decision.reasons[-1].cause}", fix)
    if decision.verdict is Verdict.ACCELERATED:
        fix = advice("Run it as a DaemonSet.")
        return MoveOff("sent to accelerator nodes, as it claims admin access to their devices", fix)
    if sign := device_sign(pod.spec):
        fix = advice("If it uses the device, have it request one. If not, take that out.")
        return MoveOff(f"judged as one that needs no device, though it has {sign.what}", fix)
    if decision.verdict is Verdict.REJECTED:
        return _move_off_rejected(pod, decision, state)
    if replacement.is_softly_fenced:
        return _move_off_softly_fenced(pod, state)
    if decision.verdict.is_fenced:
        return _move_off_fenced(pod, decision, state)
    return _move_off_untouched(pod, decision, state)


def _move_off_rejected(pod: Pod, decision: Decision, state: ClusterState) -> MoveOff:
    fields = listed([reason.field for reason in decision.reasons], 20)
    if owner := rolling_owner(pod):
        correct = on_owner(f"Correct {fields} in its template:", owner, "edit")
    else:
        correct = advice(f"Correct {fields} where it is defined.")
    causes = "; ".join(f"{reason.field}: {reason.cause}" for reason in decision.reasons)
    return MoveOff(f"rejected in enforce mode: {causes}", correct + _enforce_and_recreate(pod, state))


def _move_off_softly_fenced(pod: Pod, state: ClusterState) -> MoveOff:
    fix = _enforce_and_recreate(pod, state)
    if state.unread_volume_kinds(pod):
        outcome = "fenced in enforce mode, firmly or softly: that depends on its volumes, which were not read"
        return MoveOff(outcome, fix)
    outcome = f"only softly fenced, and may land on an accelerator node again: {pod.replacement.doubt}"
    return MoveOff(outcome, advice("Add CPU nodes that meet that need, or take the need out of its template.") + fix)


def _move_off_fenced(pod: Pod, decision: Decision, state: ClusterState) -> MoveOff:
    fix = _enforce_and_recreate(pod, state)
    if RESCUED in pod.record:
        fix = advice("It was rescued when no CPU node could be had. First see that one can be now.") + fix
    if decision.verdict is Verdict.REDIRECTED:
        return MoveOff("redirected to CPU nodes", fix)
    if any(reason.code is Code.NO_CPU_NODES for reason in decision.reasons):
        fix = advice("Add CPU nodes that fit it.") + fix
    return MoveOff("fenced off accelerator nodes in enforce mode", fix)


def _move_off_untouched(pod: Pod, decision: Decision, state: ClusterState) -> MoveOff:
    for reason in decision.reasons:
        if reason.code in _LEFT_UNFENCED:
            return MoveOff(f"untouched: {reason.cause}", advice(reason.fix))
    for reason in decision.reasons:
        if reason.code is Code.NO_CPU_NODES:
            fix = advice("Add CPU nodes that fit it.") + _enforce_and_recreate(pod, state)
            return MoveOff(f"untouched: {reason.cause}", fix)
    if pod.tolerations.stopped_by(state.nodes[pod.node_name].lasting_taints):
        return MoveOff("untouched, as the node's taint keeps it off", recreate(pod))
    fix = advice("Taint the node's group, or declare it as a pool with its real taints.")
    fix += _enforce_and_recreate(pod, state)
    return MoveOff("untouched, because the policy doesn't know that it can reach this node", fix)


def _enforce_and_recreate(pod: Pod, state: ClusterState) -> Fix:
    return opt_in(pod.namespace, state) + recreate(pod)
