"""Says in words what a pod gets."""

from collections.abc import Iterator

from webhook.decision.record import POOLS, RECORD, parse_record
from webhook.decision.result import Verdict
from webhook.kube import Json, dig
from webhook.kube.pods import SIDES, containers
from webhook.kube.selectors import PREFERRED, required_terms
from webhook.kube.wire import Expression, NodeSelectorTerm, PodSpec
from webhook.manifests.report import Result
from webhook.text import brief, listed

_PHRASES = {"In": "whose {} is {}", "NotIn": "whose {} is not {}", "Exists": "with {}", "DoesNotExist": "without {}"}
_MOST_VALUES = 3


def changes_in_words(result: Result) -> list[str]:
    if not (result.patch and result.submitted and result.pod):
        return []
    before, after = result.submitted["spec"], result.pod["spec"]
    return [*_amounts(before, after), *_tolerations(before, after), *_affinity(before, result.pod, result.verdict)]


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
    if choices and verdict is Verdict.FENCED:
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
    return " and ".join(_phrase(each) for each in term.get("matchExpressions") or () if each not in had)


def _phrase(expression: Expression) -> str:
    values = expression.get("values") or []
    shown = " or ".join(values) if len(values) <= _MOST_VALUES else f"one of {listed(values, _MOST_VALUES)}"
    return _PHRASES.get(expression.get("operator") or "", "with {} {}").format(expression.get("key"), shown)
