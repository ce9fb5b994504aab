"""`accelgate explain`: one pod, what accelgate added to it, where it fits, and why it has no node."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from webhook.capacity.fit import Answer, Fit, Why
from webhook.capacity.needs import Needs
from webhook.cluster.client import Cluster, ClusterError
from webhook.decision.record import AFFINITY, FENCE, KEPT, MODEL, POOLS, RESCUED, SOFT_FENCE, TAKEN_OUT
from webhook.decision.result import Verdict
from webhook.decision.wording import packing_in_words, taken_out_in_words
from webhook.errors import InputError
from webhook.fixes import Fix, advice, fix_text
from webhook.kube import Json
from webhook.kube.selectors import ARCH
from webhook.kube.snapshot import STORAGE_CLASS, VOLUME, VOLUME_CLAIM
from webhook.kube.store import Kind
from webhook.kube.volumes import has_persistent_volumes
from webhook.pending.diagnosis import cause_of, next_step, testimony
from webhook.pending.places import Place, places_for
from webhook.state.cluster_state import ClusterState
from webhook.state.collect import Collected, collect_live
from webhook.state.kinds import KINDS, REGISTRATION, plural_of
from webhook.state.pod import Pod
from webhook.text import brief, listed, nearest, quoted

DUMP_COMMAND = "kubectl get nodes,pods,daemonsets,namespaces,events,pvc,pv,sc -A -o json"

_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_NOT_NEEDED = ("Pod", "Namespace", "Event", "PodDisruptionBudget", "CapacityBuffer")
_ABOUT_VOLUMES = (VOLUME_CLAIM.name, VOLUME.name, STORAGE_CLASS.name)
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


class Explanation(NamedTuple):
    pod: Pod
    mode: str | None  # of its namespace
    verdict: Verdict
    added: list[str]
    places: list[Place]
    cause: str | None
    fix: Fix
    said: list[str]  # by the scheduler and the autoscaler
    unread: list[str]

    @property
    def fence(self) -> str | None:
        return _fence_of(self.pod)

    @property
    def is_waiting(self) -> bool:
        return self.pod.is_active and not self.pod.node_name


def split_name(written: str, namespace: str | None) -> tuple[str | None, str]:
    """From NAME, from pod/NAME as kubectl prints it, or from NAMESPACE/NAME as the scan does."""
    before, _, name = written.rpartition("/")
    if before and before not in ("pod", "pods", "po"):
        if namespace not in (None, before):
            raise InputError(f"{quoted(written)} is no pod in the namespace {brief(namespace)}; give a pod's name")
        namespace = before
    for what, text in (("pod", name), ("namespace", namespace)):
        if text is not None and not _NAME.fullmatch(text):
            raise InputError(f"{quoted(text)} can't be the name of a {what}; kubectl get {what}s lists them")
    return namespace, name


def collect_around(cluster: Cluster, namespace: str, name: str) -> Collected:
    """The pod and its surroundings, as far as we may read them. No other pod is read."""
    base = f"/api/v1/namespaces/{namespace}"
    if (pod := cluster.get(f"{base}/pods/{name}")) is None:
        raise InputError(f"{cluster.name}: there is no pod {name} in the namespace {namespace}; check its name and -n")
    found = collect_live(cluster, lambda _kind, _count: None, _kinds_around(pod, namespace, name))
    found.store.put("Pod", pod)
    try:
        found.store.put("Namespace", cluster.call("GET", base))
    except ClusterError as error:
        if error.status not in (403, 404):
            raise
    return found


def _kinds_around(pod: Json, namespace: str, name: str) -> Iterator[Kind]:
    has_volumes = has_persistent_volumes(pod["spec"])
    for kind in KINDS:
        if kind.name in _ABOUT_VOLUMES and not has_volumes:
            continue
        if kind.name.startswith("ResourceClaim") or kind.name == VOLUME_CLAIM.name:
            yield kind._replace(only_in=namespace)
        elif kind.name == "Event":
            yield kind._replace(only_in=namespace, fields=f"involvedObject.name={name}")
            yield kind._replace(only_in="default", fields="involvedObject.kind=NodeClaim")
        elif kind.name not in _NOT_NEEDED:
            yield kind


def find_pod(state: ClusterState, namespace: str | None, name: str) -> Pod:
    """In any namespace, if none is given."""
    pods, source = state.collected.store.all("Pod"), state.collected.source
    if not pods:
        raise InputError(f"{source}: no pods; make it with: {DUMP_COMMAND}")
    keys = [key for key in pods if key == f"{namespace or key.partition('/')[0]}/{name}"]
    if len(keys) > 1:
        raise InputError(f"{source}: several pods have that name: {listed(keys)}; choose one with -n")
    if not keys:
        names = {key: key.partition("/")[2] for key in pods}
        like = [key for key in pods if names[key].startswith(name)]
        if not like and (closest := nearest(name, names.values(), 0.6)):
            like = [key for key in pods if names[key] == closest]
        hint = f"did you mean {listed(like, 3)}?" if like else "check its name"
        raise InputError(f"{source}: there is no pod {f'{namespace}/' if namespace else ''}{name}; {hint}")
    return state.pod(keys[0])


def explain(pod: Pod, state: ClusterState) -> Explanation:
    verdict = pod.replacement.decision.verdict
    if _fence_of(pod) and not verdict.is_fenced:  # as it was, whatever we can see of the pools now
        verdict = Verdict.REDIRECTED if TAKEN_OUT in pod.annotations else Verdict.FENCED
    places = [_without_promise(it, pod) for it in places_for(pod, Needs.of(pod.spec), state, everywhere=True)]
    added, unread = list(_added(pod, state)), list(_unread(pod, state))
    known = Explanation(pod, state.mode_of(pod.namespace), verdict, added, places, None, (), [], unread)
    if not pod.is_active:
        return known
    if pod.node_name:
        fix = advice(
            "Its Events say why it isn't Ready:", "kubectl", "describe", "-n", pod.namespace, f"pod/{pod.name}"
        )
        return known._replace(fix=fix) if pod.status.unready_since else known
    if cause := cause_of(pod, state):
        return known._replace(cause=cause.message, fix=cause.fix_for(pod), said=testimony(pod, state))
    return known._replace(fix=next_step(pod), said=testimony(pod, state))


def _without_promise(place: Place, pod: Pod) -> Place:
    """`fit` took each node for empty."""
    if place.fit.answer is Answer.YES and place.nodes and all(node.name != pod.node_name for node in place.nodes):
        return place._replace(fit=Fit(Why.UNMODELLED, "room that other pods take"))
    return place


def _fence_of(pod: Pod) -> str | None:
    if FENCE in pod.record:
        return "firm"
    return "soft" if SOFT_FENCE in pod.record else None


def _why_soft(pod: Pod, state: ClusterState) -> str:
    """The record doesn't name the doubt, so this gives the one that a new pod would meet."""
    if RESCUED in pod.record:
        return "It was rescued: its service was down while a firmly fenced pod waited for a node."
    why = "Its place on CPU nodes was in doubt when it was created"
    if state.unread_volume_kinds(pod) or not state.sees_all_capacity:
        return f"{why}."
    if pod.replacement.is_softly_fenced:
        return f"{why}, and still is: {pod.replacement.doubt}."
    return f"{why}. A new pod would get the firm fence." if pod.replacement.is_firmly_fenced else f"{why}."


def _added(pod: Pod, state: ClusterState) -> Iterator[str]:
    """From the record that admission leaves on the pod."""
    record = {name: brief(detail, 200) for name, detail in pod.record.items()}
    asked = next((reason.cause for reason in pod.demand.reasons if not reason.fix), "")
    because = f", because it {asked}" if asked else ""
    if "limits" in record:
        yield f"A limit of {record['limits']}, because the scheduler counts a device only by that."
    if "tolerations" in record:
        yield f"A toleration for the taint {record['tolerations']}{because}."
    if MODEL in record:
        yield f"Node affinity for the instance types with the model {record[MODEL]}, as accelgate.io/model asks."
    if POOLS in record and AFFINITY in record:
        yield f"Node affinity that keeps it to the pool {record[POOLS]}{because}."
    elif AFFINITY in record:
        yield "Node affinity that keeps it off the pools that lack its device, or are reserved for others."
    if "prefers" in record:
        yield f"A preference for its accelerator's nodes, by the label {record['prefers']}."
    for change in packing_in_words(pod.raw):
        yield f"Packing, so that other nodes can empty: it {change}."
    if FENCE in record:
        yield "The firm fence: node affinity that keeps it off accelerator nodes, because it requests no device."
    if SOFT_FENCE in record:
        yield f"The soft fence: it prefers CPU nodes, and may run on an accelerator node. {_why_soft(pod, state)}"
    if record.get(KEPT, "").startswith(ARCH):
        yield "Node affinity for the architecture of the nodes that it was aimed at, as its images may need that."
    elif KEPT in record:
        yield "Node affinity that every node meets, because a term that is left empty would match none."
    for change in taken_out_in_words(pod.raw):
        yield f"Redirected to CPU nodes, so it {change}."


def _unread(pod: Pod, state: ClusterState) -> Iterator[str]:
    found = state.collected
    expected = {"Node", *(["NodePool"] if state.policy.inventory.karpenter else [])}
    if not pod.node_name:
        expected |= {"Event", *(["NodeClaim"] if state.policy.inventory.karpenter else [])}
    unread_volume_kinds = state.unread_volume_kinds(pod)
    expected.update(unread_volume_kinds)
    for kind, what in _NEEDED_FOR.items():
        if kind in _ABOUT_VOLUMES and kind not in unread_volume_kinds:
            continue
        if kind.startswith("ResourceClaim") and not pod.spec.get("resourceClaims"):
            continue
        if kind in found.forbidden and kind in found.known:  # the pod's own Events may be read, and no others
            yield "You may not list the Events of NodeClaims, which say why an earlier launch failed."
        elif kind in found.forbidden:
            yield f"You may not list {plural_of(kind)}, which say {what}."
        elif kind in expected and not state.knows(kind):
            yield f"The dump has no {plural_of(kind)}, which say {what}."


def explanation_json(explanation: Explanation) -> Json:
    return {
        "pod": explanation.pod.id,
        "node": explanation.pod.node_name or None,
        "mode": explanation.mode,
        "verdict": explanation.verdict,
        "fence": explanation.fence,
        "added": explanation.added,
        "places": list(map(_place_json, explanation.places)),
        "cause": explanation.cause,
        "fix": fix_text(explanation.fix) or None,
        "said": explanation.said,
        "unread": explanation.unread,
    }


def _place_json(place: Place) -> Json:
    found = place.fit
    return {
        "name": place.name,
        "kind": place.kind,
        "count": len(place.members),
        "fit": found.answer,
        "code": found.code,
        "message": found.message,
    }
