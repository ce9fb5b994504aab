"""Node selectors, node affinity and label selectors."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from webhook.kube import Json, dig
from webhook.kube.wire import Expression, NodeSelectorTerm, PodSpec
from webhook.text import brief, listed

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
OLD_INSTANCE_TYPE = "beta.kubernetes.io/instance-type"
HOSTNAME = "kubernetes.io/hostname"
ARCH, OS = "kubernetes.io/arch", "kubernetes.io/os"
ZONE, REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
# The labels that say where a node is. EBS volumes name their zone by their CSI driver's own key.
LOCATION_KEYS = (
    ZONE,
    REGION,
    "topology.k8s.aws/zone-id",
    "topology.ebs.csi.aws.com/zone",
    "topology.ebs.csi.eks.amazonaws.com/zone",
)
NODE_NAME = "field:metadata.name"  # stands for `matchFields`; no label key has a colon

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
TERMS_FIELD = f"spec.affinity.nodeAffinity.{REQUIRED}"

NAME_PATTERN = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
DNS_LABEL_PATTERN = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
SHORT_PREFIX_PATTERN = r"(?=[^/]{1,253}(?:/|$))"
KEY_PATTERN = rf"{SHORT_PREFIX_PATTERN}(?:{DNS_LABEL_PATTERN}(?:\.{DNS_LABEL_PATTERN})*/)?{NAME_PATTERN}"

_STEPS_A_TERM, _STEPS_A_REQUIREMENT = 30, 8
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_OLDER_SPELLINGS = {
    OLD_INSTANCE_TYPE: INSTANCE_TYPE,
    "beta.kubernetes.io/arch": ARCH,
    "beta.kubernetes.io/os": OS,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": REGION,
}


def is_label_key(text: str) -> bool:
    return re.fullmatch(KEY_PATTERN, text) is not None


def is_label_value(text: str) -> bool:
    return not text or re.fullmatch(NAME_PATTERN, text) is not None


def canonical(key: str) -> str:
    return _OLDER_SPELLINGS.get(key, key)


@lru_cache(maxsize=1024)
def _integer(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) else None


class Requirement(NamedTuple):
    key: str
    operator: str
    values: Sequence[str] = ()

    @classmethod
    def of(cls, raw: Expression, prefix: str = "") -> "Requirement":
        return cls(prefix + (raw.get("key") or ""), raw.get("operator") or "", raw.get("values") or ())

    @property
    def bound(self) -> int | None:
        """The number that Gt or Lt compares with. None for any other operator, and for a value that is no number."""
        return _integer(self.values[0]) if self.operator in ("Gt", "Lt") and len(self.values) == 1 else None

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value, or a missing one, meets the requirement."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None:
                number, bound = _integer(value), self.bound
                if number is not None and bound is not None:
                    return number > bound if self.operator == "Gt" else number < bound
        return False

    def implies(self, other: "Requirement") -> bool:
        if self.key != other.key:
            return False
        if self.operator == "In":
            return all(other.accepts(value) for value in self.values)
        if self.operator == "DoesNotExist":
            return other.accepts(None)
        return self.operator == other.operator == "NotIn" and set(self.values) >= set(other.values)

    def expression(self) -> Expression:
        key, operator, values = self
        if values:
            return {"key": key, "operator": operator, "values": [*values]}
        return {"key": key, "operator": operator}

    def __str__(self) -> str:
        words = f"{brief(self.key.removeprefix('field:'))} {brief(self.operator)} {listed(self.values, 2)}"
        return words.rstrip().replace(" In ", "=", 1)


Term = Sequence[Requirement]


def can_all_hold(needs: Term) -> bool:
    """Whether some value of one label, or its absence, meets all these requirements on it."""
    excluded = {value for need in needs if need.operator == "NotIn" for value in need.values}
    others = [need for need in needs if need.operator not in ("In", "NotIn")]
    candidates: Iterable[str | None]
    if named := [set(need.values) for need in needs if need.operator == "In"]:
        candidates = set.intersection(*named) - excluded
    else:
        floors = [need.bound for need in others if need.operator == "Gt" and need.bound is not None]
        numbers = map(str, itertools.count(max(floors, default=-1) + 1))
        candidates = [None, next(number for number in numbers if number not in excluded)]
    return any(all(need.accepts(value) for need in others) for value in candidates)


def is_empty(term: NodeSelectorTerm) -> bool:
    """An empty term matches no node, and adding to it would turn it into a match."""
    return not term.get("matchExpressions") and not term.get("matchFields")


def required_terms(spec: PodSpec) -> list[NodeSelectorTerm] | None:
    if "affinity" not in spec:
        return None
    required = dig(spec, "affinity", "nodeAffinity", REQUIRED)
    return None if required is None else required.get("nodeSelectorTerms") or []


def requirements_of(term: NodeSelectorTerm) -> Term:
    return [Requirement.of(raw) for raw in term.get("matchExpressions") or ()] + [
        Requirement.of(raw, "field:") for raw in term.get("matchFields") or ()
    ]


class Selection(NamedTuple):
    """Where a pod may run: on nodes that meet all of `selector` and any one of `terms`."""

    selector: Term
    terms: Sequence[Term]

    @classmethod
    def of(cls, spec: PodSpec, terms: list[NodeSelectorTerm] | None) -> "Selection":
        labels = spec.get("nodeSelector")
        if not labels and terms is None:
            return ANYWHERE
        return cls(
            [Requirement(key, "In", (value or "",)) for key, value in labels.items()] if labels else (),
            ((),) if terms is None else [requirements_of(term) for term in terms if not is_empty(term)],
        )

    @property
    def requirements(self) -> list[Requirement]:
        return [need for term in (self.selector, *self.terms) for need in term]

    @property
    def steps(self) -> int:
        """Roughly how many microseconds it takes to hold it against a pool's requirements."""
        if self is ANYWHERE:
            return 0

        def of_term(term: Term) -> int:
            return sum(_STEPS_A_REQUIREMENT + len(need.values) for need in term)

        shared = _STEPS_A_TERM + of_term(self.selector)
        return sum(shared + of_term(term) for term in self.terms)

    @property
    def names_nodes(self) -> bool:
        return self is not ANYWHERE and any(need.key in (HOSTNAME, NODE_NAME) for need in self.requirements)

    def implies(self, alternatives: Sequence[Term]) -> bool:
        """Whether every node that it admits meets one of these terms."""
        keys = {need.key for wanted in alternatives for need in wanted}
        selector = [need for need in self.selector if need.key in keys]

        def confines(term: Term) -> bool:
            own = [*selector, *term]
            return any(all(any(has.implies(need) for has in own) for need in wanted) for wanted in alternatives)

        return all(map(confines, self.terms))

    def admits(self, node_name: str, labels: Mapping[str, str]) -> bool:
        def meets(term: Term) -> bool:
            return all(need.accepts(node_name if need.key == NODE_NAME else labels.get(need.key)) for need in term)

        return meets(self.selector) and any(map(meets, self.terms))


ANYWHERE = Selection((), ((),))


def label_selector_matches(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """A missing selector matches nothing, and an empty one everything."""
    if selector is None:
        return False
    return all(labels.get(key) == value for key, value in (selector.get("matchLabels") or {}).items()) and all(
        Requirement.of(raw).accepts(labels.get(raw.get("key"))) for raw in selector.get("matchExpressions") or ()
    )


def merged(needs: Iterable[Requirement]) -> Term:
    """NotIn and DoesNotExist requirements, each key once."""
    values: dict[tuple[str, str], set[str]] = {}
    for need in needs:
        values.setdefault((need.operator, need.key), set()).update(need.values)
    return [Requirement(key, operator, tuple(sorted(values[operator, key]))) for operator, key in sorted(values)]
