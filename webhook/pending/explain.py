"""`accelgate explain`: one pod, what accelgate added to it, where it fits, and why it has no node.

The command reads only the pod and its surroundings (`collect_around`), so that someone with rights to one namespace can
run it. `explain` puts the answer together, and notes what it could not read.
"""

import re
from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import NamedTuple

from webhook.capacity.fit import Answer, Fit, Why
from webhook.capacity.needs import Needs
from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.record import FENCE, SOFT_FENCE, TAKEN_OUT
from webhook.decision.result import Verdict
from webhook.errors import InputError
from webhook.fixes import Fix, advice, fix_text
from webhook.kube import Json, dig
from webhook.kube.snapshot import STORAGE_CLASS, VOLUME, VOLUME_CLAIM
from webhook.kube.store import Kind
from webhook.kube.volumes import has_persistent_volumes
from webhook.pending.additions import additions_in_words
from webhook.pending.candidates import Candidate, CandidateKind, candidates_for
from webhook.pending.diagnosis import cause_of, next_step, scheduling_messages
from webhook.pending.lookups import Lookups
from webhook.pending.scheduler_message import parse_scheduler_message
from webhook.pending.ties import affinity_terms, namespaces_of
from webhook.scaledown.gate import Gate
from webhook.state.cluster_state import ClusterState
from webhook.state.collect import Collected, collect_live
from webhook.state.kinds import KINDS, REGISTRATION, plural_of
from webhook.state.pod import Pod
from webhook.text import brief, listed, nearest, quoted

DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,namespaces,events,pvc,pv,sc -A -o json"

_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_NOT_LISTED = ("Pod", "Namespace", "PodDisruptionBudget", "CapacityBuffer")
_VOLUME_KINDS = (VOLUME_CLAIM.name, VOLUME.name, STORAGE_CLASS.name)
_RESOURCE_CLAIM_KINDS = ("ResourceClaim", "ResourceClaimTemplate")
_NEEDED_FOR = {
    "Node": "whether it fits a node",
    "NodePool": "whether Karpenter can launch a node for it",
    "NodeClaim": "whether a launch fails",
    "Event": "what its autoscaler says",
    "DaemonSet": "what DaemonSets take of a new node",
    "ResourceClaim": "what its claims ask for",
    "ResourceClaimTemplate": "what its claims ask for",
    VOLUME_CLAIM.name: "which volumes it has",
    VOLUME.name: "which nodes can mount its volumes",
    STORAGE_CLASS.name: "where its new volumes can be made",
    REGISTRATION: "whether accelgate acts on its namespace",
}


class Fence(StrEnum):
    FIRM = "firm"
    SOFT = "soft"


class Explanation(NamedTuple):
    """The fields are named as the keys of the JSON output."""

    pod: Pod
    mode: str | None  # of its namespace
    verdict: Verdict
    fence: Fence | None
    added: list[str]
    places: list[Candidate]
    cause: str | None
    fix: Fix
    said: list[str]  # by the scheduler and the autoscaler
    unread: list[str]

    @property
    def is_waiting(self) -> bool:
        return _is_waiting(self.pod)


# Finding the pod


def split_name(written: str, namespace: str | None) -> tuple[str | None, str]:
    """Return the namespace and name in NAME, in pod/NAME as kubectl prints it, or in the scan's NAMESPACE/NAME."""
    prefix, _, name = written.rpartition("/")
    if prefix and prefix not in ("pod", "pods", "po"):
        if namespace not in (None, prefix):
            raise InputError(f"{quoted(written)} is no pod in the namespace {brief(namespace)}; give a pod's name")
        namespace = prefix
    _check_name("pod", name)
    if namespace is not None:
        _check_name("namespace", namespace)
    return namespace, name


def _check_name(noun: str, name: str) -> None:
    if not _OBJECT_NAME.fullmatch(name):
        raise InputError(f"{quoted(name)} can't be the name of a {noun}; kubectl get {noun}s lists them")


def collect_around(cluster: Cluster, namespace: str, name: str) -> Collected:
    """Read the pod and its surroundings, as far as the user may. Other pods are read only if it is tied to them."""
    namespace_path = f"/api/v1/namespaces/{namespace}"
    pod = cluster.get(f"{namespace_path}/pods/{name}")
    if pod is None:
        raise InputError(f"{cluster.name}: there is no pod {name} in the namespace {namespace}; check its name and -n")
    collected = collect_live(cluster, lambda _kind, _count: None, _kinds_around(pod, namespace, name))
    collected.store.put("Pod", pod)
    for partner in _possible_partners(cluster, pod, namespace):
        collected.store.put("Pod", partner)
    try:
        collected.store.put("Namespace", cluster.call("GET", namespace_path))
    except ClusterError as error:
        if error.status not in (403, 404):
            raise
    return collected


def _possible_partners(cluster: Cluster, pod: Json, own_namespace: str) -> Iterator[Json]:
    """Yield the pods that have the labels which a waiting pod's required pod affinity names."""
    if pod["spec"].get("nodeName"):
        return
    for term in affinity_terms(pod["spec"]):
        labels = dig(term, "labelSelector", "matchLabels") or {}
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        for namespace in namespaces_of(term, own_namespace):
            try:
                yield from cluster.items(f"/api/v1/namespaces/{namespace}/pods", labelSelector=selector)
            except ClusterError as error:
                if error.status != 403:
                    raise


def _kinds_around(pod: Json, namespace: str, name: str) -> Iterator[Kind]:
    """Yield the kinds to list for this pod, each narrowed as far as it can be."""
    has_volumes = has_persistent_volumes(pod["spec"])
    for kind in KINDS:
        if kind.name in _NOT_LISTED or (kind.name in _VOLUME_KINDS and not has_volumes):
            continue
        if kind.name in _RESOURCE_CLAIM_KINDS or kind.name == VOLUME_CLAIM.name:
            yield kind._replace(only_in=namespace)
        elif kind.name == "Event":
            yield kind._replace(only_in=namespace, fields=f"involvedObject.name={name}")
            # A NodeClaim has no namespace, so its Events are in default.
            yield kind._replace(only_in="default", fields="involvedObject.kind=NodeClaim")
        else:
            yield kind


def find_pod(state: ClusterState, namespace: str | None, name: str) -> Pod:
    """Return the collected pod of that name. If no namespace is given, it may be in any."""
    source = state.collected.source
    all_keys = state.collected.store.all("Pod").keys()
    if not all_keys:
        raise InputError(f"{source}: no pods; make it with: {DUMP_COMMAND}")

    if namespace:
        wanted = f"{namespace}/{name}"
        keys = [wanted] if wanted in all_keys else []
    else:
        wanted = name
        keys = [key for key in all_keys if _name_in(key) == name]

    if len(keys) > 1:
        raise InputError(f"{source}: several pods have that name: {listed(keys)}; choose one with -n")
    if not keys:
        similar = _similar_pods(name, all_keys)
        hint = f"did you mean {listed(similar, 3)}?" if similar else "check its name"
        raise InputError(f"{source}: there is no pod {wanted}; {hint}")
    return state.pod(keys[0])


def _similar_pods(name: str, keys: Collection[str]) -> list[str]:
    """Return the keys of the pods whose names start with this one, or else of those that are spelt most like it."""
    longer = [key for key in keys if _name_in(key).startswith(name)]
    if longer:
        return longer
    closest = nearest(name, [_name_in(key) for key in keys], 0.6)
    return [key for key in keys if _name_in(key) == closest]


def _name_in(key: str) -> str:
    _namespace, _, name = key.partition("/")
    return name


# Explaining it


def explain(pod: Pod, state: ClusterState) -> Explanation:
    cause_message = None
    fix: Fix = ()
    messages = []
    if _is_waiting(pod):
        messages = scheduling_messages(pod, state)
        if cause := cause_of(pod, state):
            cause_message = cause.message
            fix = Gate(state).review(cause.fix_for(pod))
        else:
            fix = next_step(pod)
    elif pod.is_active and pod.status.unready_since:
        text = "Its Events say why it isn't Ready:"
        fix = advice(text, "kubectl", "describe", "-n", pod.namespace, f"pod/{pod.name}")

    return Explanation(
        pod=pod,
        mode=state.mode_of(pod.namespace),
        verdict=_verdict_of(pod),
        fence=_fence_of(pod),
        added=additions_in_words(pod, state),
        places=_all_candidates(pod, state),
        cause=cause_message,
        fix=fix,
        said=messages,
        unread=list(_notes_on_unread_kinds(pod, state)),
    )


def _is_waiting(pod: Pod) -> bool:
    return pod.is_active and not pod.node_name


def _fence_of(pod: Pod) -> Fence | None:
    if FENCE in pod.record:
        return Fence.FIRM
    if SOFT_FENCE in pod.record:
        return Fence.SOFT
    return None


def _verdict_of(pod: Pod) -> Verdict:
    """Return the verdict that the pod would get now, unless its record shows that it was fenced."""
    verdict = pod.replacement.decision.verdict
    if verdict.is_fenced or _fence_of(pod) is None:
        return verdict
    return Verdict.REDIRECTED if TAKEN_OUT in pod.annotations else Verdict.FENCED


def _all_candidates(pod: Pod, state: ClusterState) -> list[Candidate]:
    scheduler = parse_scheduler_message(pod.status.scheduler_message)
    candidates = candidates_for(pod, Needs.of(pod.spec), scheduler, Lookups(state), everywhere=True)
    return [_without_promise(candidate, pod) for candidate in candidates]


def _without_promise(candidate: Candidate, pod: Pod) -> Candidate:
    """Turn a `yes` into a `maybe` for nodes that the pod isn't on, because `fit` took each node for empty."""
    if candidate.kind is not CandidateKind.NODE or candidate.fit.answer is not Answer.YES:
        return candidate
    if any(node.name == pod.node_name for node in candidate.members):
        return candidate
    return candidate._replace(fit=Fit(Why.UNMODELLED, "room that other pods take"))


def _notes_on_unread_kinds(pod: Pod, state: ClusterState) -> Iterator[str]:
    """Yield a note for each kind that bears on the pod, and is forbidden or missing from the dump."""
    unread_volume_kinds = state.unread_volume_kinds(pod)
    expected = _kinds_expected_in_a_dump(pod, state) | set(unread_volume_kinds)
    for kind, purpose in _NEEDED_FOR.items():
        if kind in _VOLUME_KINDS and kind not in unread_volume_kinds:
            continue
        if kind in _RESOURCE_CLAIM_KINDS and not pod.spec.get("resourceClaims"):
            continue
        if state.is_forbidden(kind) and state.knows(kind):  # the pod's own Events may be read, and no others
            yield "You may not list the Events of NodeClaims, which say why an earlier launch failed."
        elif state.is_forbidden(kind):
            yield f"You may not list {plural_of(kind)}, which say {purpose}."
        elif kind in expected and not state.knows(kind):
            yield f"The dump has no {plural_of(kind)}, which say {purpose}."


def _kinds_expected_in_a_dump(pod: Pod, state: ClusterState) -> set[str]:
    has_karpenter = state.policy.inventory.has_karpenter
    kinds = {"Node"}
    if has_karpenter:
        kinds.add("NodePool")
    if not pod.node_name:
        kinds.add("Event")
        if has_karpenter:
            kinds.add("NodeClaim")
    return kinds


def explanation_json(explanation: Explanation) -> Json:
    return {
        "pod": explanation.pod.id,
        "node": explanation.pod.node_name or None,
        "mode": explanation.mode,
        "verdict": explanation.verdict,
        "fence": explanation.fence,
        "added": explanation.added,
        "places": [_candidate_json(candidate) for candidate in explanation.places],
        "cause": explanation.cause,
        "fix": fix_text(explanation.fix) or None,
        "said": explanation.said,
        "unread": explanation.unread,
    }


def _candidate_json(candidate: Candidate) -> Json:
    return {
        "name": candidate.name,
        "kind": candidate.kind_in_words,
        "count": len(candidate.members),
        "fit": candidate.fit.answer,
        "code": candidate.fit.code,
        "message": candidate.fit.message,
    }
