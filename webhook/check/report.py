"""Judges every pod in the input, for `check` and for `POST /mutate`, and says in words what it gets."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import jsonpatch

from webhook.check import argo, submit
from webhook.check.find import is_built_in, templates_of
from webhook.check.redaction import redacted
from webhook.check.snapshot import add_to_snapshot
from webhook.check.template import Template
from webhook.decision.advice import elastic_inference, near_misses
from webhook.decision.engine import decide
from webhook.decision.existing import resubmitted
from webhook.decision.record import (
    POOLS,
    RECORD,
    SOFT_FENCE,
    parse_record,
)
from webhook.decision.result import ENFORCE, Code, Reason, Verdict, annotation_field
from webhook.decision.wording import packing_in_words, phrase, taken_out_in_words
from webhook.documents.objects import Inputs, Object
from webhook.documents.values import mapping
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.pods import SIDES, containers, display_name, metadata_of
from webhook.kube.schema import POD, conform
from webhook.kube.selectors import PREFERRED, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.wire import Expression, NodeSelectorTerm, PodSpec
from webhook.policy.model import Policy, with_discovery
from webhook.review import read_review
from webhook.text import brief, listed

_FLAVOR_NOT_KNOWN = Reason(
    Code.KUEUE,
    "metadata.labels",
    "the pod requests no device, and its queue's flavor may still send it to an accelerator node",
    "The mode redirect prevents that.",
)


@dataclass(frozen=True)
class Assumptions:
    policy: Policy
    snapshot: Snapshot
    namespace: str = "default"  # for objects that name none
    toleration_plugin: bool = True
    mode: str = ENFORCE
    now: float = field(default_factory=time.time)


class Library:
    """The objects that others may refer to."""

    def __init__(self, objects: Iterable[Object], default_namespace: str = "") -> None:
        self._specs: dict[tuple[str, str, str], Json] = {}
        for each in objects:
            if each.group == argo.GROUP and each.kind in (argo.TEMPLATE, argo.CLUSTER_TEMPLATE):
                key = self._key(each.kind, each.namespace or default_namespace, each.name)
                self._specs[key] = mapping(each.raw.get("spec"))

    def seen_from(self, namespace: str) -> argo.Lookup:
        return lambda kind, name: self._specs.get(self._key(kind, namespace, name))

    @staticmethod
    def _key(kind: str, namespace: str, name: str) -> tuple[str, str, str]:
        return kind, "" if kind == argo.CLUSTER_TEMPLATE else namespace, name


@dataclass
class Result:
    object: Object
    template: Template
    verdict: Verdict
    reasons: list[Reason]
    patch: list[Json] = field(default_factory=list)
    submitted: Json | None = None  # the pod as the webhook gets it
    pod: Json | None = None  # and as it is stored
    namespace: str = ""

    @property
    def fails(self) -> bool:
        return self.verdict is Verdict.REJECTED or any(
            reason.code == Code.API_SERVER_REFUSES for reason in self.reasons
        )

    @property
    def has_warnings(self) -> bool:
        return any(reason.fix for reason in self.reasons)

    def as_json(self) -> Json:
        return {
            "source": self.object.source,
            "line": self.object.line,
            "namespace": self.namespace,
            "kind": self.object.kind,
            "name": self.object.name,
            "template": self.template.path,
            "verdict": self.verdict.value,
            "reasons": [{"code": it.code, "field": it.field, "message": it.message} for it in self.reasons],
            "patch": self.patch,
            "pod": self.pod,
        }


def judge_all(inputs: Inputs, assume: Assumptions, library: Library | None = None) -> Iterator[Result]:
    """An object that can't be read adds to `inputs.errors`, and the others are still judged."""
    library = library or Library(inputs.objects, assume.namespace)
    if add_to_snapshot(assume.snapshot, inputs, assume.namespace) & {"Node", "NodePool"}:
        assume = replace(assume, policy=with_discovery(assume.policy, assume.snapshot))
    for each in inputs.objects:
        try:
            if each.kind == "AdmissionReview":
                yield _judge_review(each, assume)
            else:
                namespace = each.namespace or assume.namespace
                for template in templates_of(each, library.seen_from(namespace)):
                    yield replace(_judge_template(each, template, namespace, assume), namespace=namespace)
        except InputError as error:
            inputs.errors.append(str(each.error(error)))


def report_json(results: list[Result], errors: list[str]) -> Json:
    return {"results": [result.as_json() for result in results], "errors": errors}


def live_report_json(results: list[Result], errors: list[str]) -> Json:
    """The pods are other people's, and may hold their secrets. A patch touches only fields that are shown."""
    return report_json([replace(result, pod=result.pod and redacted(result.pod)) for result in results], errors)


def _judge_review(each: Object, assume: Assumptions) -> Result:
    """Its pod has been through the API server already."""
    request = read_review(each.raw)
    if request.pod is None:
        reason = Reason(Code.NOT_A_POD, "request", "creates no pod")
        return Result(each, Template(""), Verdict.UNTOUCHED, [reason], namespace=request.namespace)
    pod = conform(request.pod, POD, "request.object")
    named = each._replace(raw={"kind": "Pod", "metadata": {"name": display_name(metadata_of(pod))}})
    template = Template("", pod.get("metadata"), pod["spec"], spec_home=pod["spec"], metadata_home=pod)
    return _judge(named, template, submit.clone(pod), request.namespace, request.requester, assume)


def _judge_template(each: Object, template: Template, namespace: str, assume: Assumptions) -> Result:
    if template.unknown:
        return _unknown(each, template, template.unknown)
    built_in, is_pod = is_built_in(each), is_built_in(each) and each.kind == "Pod"
    unquoted: list[str] = []
    pod = submit.clone({"apiVersion": "v1", "kind": "Pod", "metadata": template.metadata or {}, "spec": template.spec})
    try:
        conform(pod, POD, template.path, unquoted.append)
    except InputError as error:
        if built_in:
            raise
        return _unknown(each, template, str(error))  # its operator may fill in placeholders
    pod["metadata"]["namespace"] = namespace
    faults = [
        Reason(Code.API_SERVER_REFUSES, where, "is not text, so the API server refuses it", "Put it in quotes.")
        for where in unquoted[:5]
    ]

    requester: str | None = ""
    if is_pod and pod["metadata"].get("uid"):  # from `kubectl get`, so its owner is real
        again, requester = resubmitted(pod)
        pod = pod if submit.was_created_with_its_node(pod) else again
    elif not is_pod:
        pod["metadata"].setdefault("generateName", each.name.removesuffix("-") + "-")
    if not built_in:
        submit.own(pod, each.kind, each.name)
    elif not is_pod:
        requester = submit.submit_as_controller(pod, each.kind, each.name)
        faults += submit.refusals(pod["spec"], f"the {each.kind} before any pod exists")
        _assume_limits(pod)
    is_queued = submit.submit_through_kueue(pod, each.raw)
    submit.apply_defaults(pod, assume.toleration_plugin)

    result = _judge(each, template, pod, namespace, requester, assume)
    if result.verdict is Verdict.REJECTED and template.doubt:
        return _unknown(each, template, f"it would be rejected as written, but {template.doubt}")
    if result.verdict is not Verdict.ACCELERATED and template.gets_devices:
        return _unknown(each, template, template.gets_devices)
    if result.pod and not faults and result.verdict is not Verdict.REJECTED:
        faults += submit.refusals(result.pod["spec"], "the pod")
    if built_in and not is_pod:
        result.reasons += _misplaced_annotations(each, pod)
    if is_queued and assume.mode == ENFORCE and result.verdict in (Verdict.UNTOUCHED, Verdict.FENCED):
        result.reasons.insert(0, _FLAVOR_NOT_KNOWN)
    if faults:
        result.reasons = faults + [reason for reason in result.reasons if reason.code is not Code.UNEQUAL_AMOUNTS]
    return result


def _misplaced_annotations(each: Object, pod: Json) -> list[Reason]:
    own = mapping(dig(each.raw, "metadata", "annotations")).keys() - mapping(pod["metadata"].get("annotations")).keys()
    cause, fix = f"is on the {each.kind}, where its pods don't get it", "Move it to the pod template."
    return [
        Reason(Code.NEAR_MISS, annotation_field(brief(key)), cause, fix)
        for key in sorted(own)
        if key.startswith("accelgate.io/")
    ]


def _assume_limits(pod: Json) -> None:
    """No pod webhook can repair a refused template, so the patch is the one for the corrected template."""
    for container in containers(pod["spec"]):
        if devices := {name: amount for name, amount in container.amounts("requests").items() if "/" in name}:
            container.raw["resources"]["limits"] = devices | container.amounts("limits")


def _judge(
    each: Object, template: Template, pod: Json, namespace: str, requester: str | None, assume: Assumptions
) -> Result:
    decision = decide(pod, namespace, requester, assume.policy, assume.snapshot, mode=assume.mode, now=assume.now)
    patch = submit.clone(decision.patch)
    stored = mapping(jsonpatch.apply_patch(submit.clone(pod), submit.clone(patch), in_place=True))
    if patch and assume.toleration_plugin:  # the API server runs its plugins again after a webhook's change
        submit.apply_toleration_plugin(stored["spec"])
    advice = [*near_misses(pod, assume.policy), *filter(None, [elastic_inference(pod)])]
    return Result(each, template, decision.verdict, decision.reasons + advice, patch, pod, stored, namespace)


def _unknown(each: Object, template: Template, why: str) -> Result:
    return Result(each, template, Verdict.UNKNOWN, [Reason(Code.UNRESOLVED_WORKLOAD, template.path, why)])


def changes_in_words(result: Result) -> list[str]:
    if not (result.patch and result.submitted and result.pod):
        return []
    before, after = result.submitted["spec"], result.pod["spec"]
    placement = [*taken_out_in_words(result.pod), *_affinity(before, result.pod, result.verdict)]
    return [*_amounts(before, after), *_tolerations(before, after), *placement, *packing_in_words(result.pod)]


def _amounts(before: PodSpec, after: PodSpec) -> Iterator[str]:
    for old, new in zip(containers(before), containers(after), strict=True):
        added = {name: it for side in SIDES for name, it in new.amounts(side).items() if name not in old.amounts(side)}
        if added:
            amounts = listed(f"{amount} {name}" for name, amount in added.items())
            yield f"gets {amounts} in its container {brief(new.raw.get('name'))}"


def _tolerations(before: PodSpec, after: PodSpec) -> Iterator[str]:
    if added := (after.get("tolerations") or [])[len(before.get("tolerations") or ()) :]:
        taints = ("=".join(filter(None, (each.get("key"), each.get("value")))) for each in added)
        yield f"gets a toleration for {listed(taints, 8)}"


def _affinity(before: PodSpec, pod: Json, verdict: Verdict) -> Iterator[str]:
    own, terms = required_terms(before) or [], required_terms(pod["spec"]) or []
    had = [each for term in own for each in term.get("matchExpressions") or ()]
    choices = list(dict.fromkeys(filter(None, (_nodes(term, had) for term in terms))))
    if SOFT_FENCE in parse_record(dig(pod, "metadata", "annotations", RECORD) or ""):
        yield "gets a preference for other nodes than accelerator nodes"
        return
    if choices and verdict.is_fenced:
        yield "gets node affinity that keeps it off accelerator nodes"
    elif choices:
        pools = parse_record(dig(pod, "metadata", "annotations", RECORD) or "").get(POOLS)
        yield f"must run on a node {', or on one '.join(choices)}" + (f" (pool {pools})" if pools else "")
    elif terms != own:
        yield "loses the node affinity that accelgate gave it earlier"
    wishes = [dig(spec, "affinity", "nodeAffinity", PREFERRED) or [] for spec in (before, pod["spec"])]
    for wish in wishes[1][len(wishes[0]) :]:
        yield f"prefers a node {_nodes(wish['preference'], [])}"


def _nodes(term: NodeSelectorTerm, had: list[Expression]) -> str:
    return " and ".join(phrase(each) for each in term.get("matchExpressions") or () if each not in had)
