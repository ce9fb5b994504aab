"""Taints, and which of them a pod tolerates."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from webhook.kube import Json
from webhook.kube.selectors import Requirement
from webhook.kube.wire import Toleration

EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_ANY_VALUE_AND_EFFECT = (None, "")
# Set for a while by Kubernetes, an autoscaler, a health check or a node agent that is starting.
_TRANSIENT = re.compile(
    r"node\.(cloudprovider\.)?kubernetes\.io/|karpenter\.sh/|(ToBeDeletedBy|DeletionCandidateOf)ClusterAutoscaler"
    r"|(startup|status|ignore)-taint\.cluster-autoscaler\.|aws-node-termination-handler/|readiness\.k8s\.io/"
    r"|.*[/.-](not-?ready|uninitiali[sz]ed)$|sagemaker\.amazonaws\.com/node-health-status$"
)


class Taint(NamedTuple):
    key: str
    value: str | None  # None: any value, where it differs between clusters
    effect: str = "NoSchedule"

    @classmethod
    def of(cls, raw: Json) -> "Taint":
        return cls(raw.get("key") or "", raw.get("value") or "", raw.get("effect") or "")

    @classmethod
    def parse(cls, text: str) -> "Taint":
        """kubectl's spelling: `key=value:Effect` or `key:Effect`."""
        pair, _, effect = text.partition(":")
        key, _, value = pair.partition("=")
        return cls(key, value, effect)

    @property
    def blocks(self) -> bool:
        return self.effect != "PreferNoSchedule"

    @property
    def is_transient(self) -> bool:
        return _TRANSIENT.match(self.key) is not None

    def toleration(self) -> Toleration:
        return tolerations_of([self])[0]

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


def tolerations_of(taints: Iterable[Taint]) -> list[Toleration]:
    return [
        {"key": key, "operator": "Equal", "value": value, "effect": effect}
        if value
        else {"key": key, "operator": "Exists" if value is None else "Equal", "effect": effect}
        for key, value, effect in taints
    ]


class Tolerations:
    """A pod's tolerations, indexed so that a look-up costs the same however many there are."""

    __slots__ = ("_bounds", "_by_key")

    def __init__(self, tolerations: Iterable[Toleration] = ()) -> None:
        self._by_key: dict[str, set[tuple[str | None, str]]] = {}
        self._bounds: list[tuple[Requirement, str]] = []  # Gt and Lt, where a cluster enables them
        for toleration in tolerations:
            key, operator, effect = (
                toleration.get("key") or "",
                toleration.get("operator"),
                toleration.get("effect") or "",
            )
            value = None if operator == "Exists" else toleration.get("value") or ""
            if operator == "Gt" or operator == "Lt":
                self._bounds.append((Requirement(key, operator, (value or "",)), effect))
                value = f"{operator} {value}"  # which no taint has
            self._by_key.setdefault(key, set()).add((value, effect))

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def name_any_of(self, keys: Iterable[str]) -> bool:
        """Return whether a toleration has one of these keys."""
        return not self._by_key.keys().isdisjoint(keys)

    def tolerate(self, taint: Taint) -> bool:
        key, value, effect = taint
        for rules in (self._by_key.get(key), self._by_key.get("")):
            if rules and not rules.isdisjoint(((None, effect), (None, ""), (value, effect), (value, ""))):
                return True
        return bool(self._bounds) and any(
            bound.key == key and own in ("", effect) and bound.accepts(value) for bound, own in self._bounds
        )

    def lacking(self, taints: Iterable[Taint]) -> list[Taint]:
        if _ANY_VALUE_AND_EFFECT in self._by_key.get("", ()):
            return []
        mentioned, keyless = self._by_key, "" in self._by_key
        return [taint for taint in taints if not ((keyless or taint[0] in mentioned) and self.tolerate(taint))]

    def tolerate_some_value(self, key: str) -> bool:
        """Whether a NoSchedule taint with this key is tolerated for at least one value."""
        for name in (key, ""):
            for _, effect in self._by_key.get(name, ()):
                if effect in ("", "NoSchedule"):
                    return True
        return False

    def stopped_by(self, taints: Iterable[Taint]) -> list[Taint]:
        return [taint for taint in self.lacking(taints) if taint.blocks]


CORDON = Taint("node.kubernetes.io/unschedulable", "")
