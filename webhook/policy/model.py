"""The policy in force: the operator's settings and the pools, prepared for quick decisions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, TypeVar

from webhook.capacity.accelerators import Accelerator, Accelerators, matcher
from webhook.capacity.discovery import Declared, discover
from webhook.capacity.fit import LikelyPools
from webhook.capacity.index import ShapeIndex, Shapes
from webhook.capacity.pools import ALWAYS_SHARED, Inventory, NodeTemplate, Pool, Source, accelerator_of, pool_of
from webhook.capacity.remembered import Seen
from webhook.kube import Json
from webhook.kube.nodepools import NODEPOOL_LABEL
from webhook.kube.snapshot import Node, Snapshot
from webhook.kube.times import written
from webhook.policy.settings import ExemptionSettings, PolicySettings, PoolSettings

# A cluster must be able to start these with the webhook down. The chart excludes the same ones.
EXCLUDED_NAMESPACES = ("kube-system", "calico-system", "tigera-operator", "cilium", "kube-flannel")

_MOST_KEPT = 1024

T = TypeVar("T")
Test = Callable[[str], object]


class Exemption(NamedTuple):
    settings: ExemptionSettings
    fits_namespace: Test
    fits_service_account: Test
    fits_requester: Test

    @classmethod
    def of(cls, settings: ExemptionSettings) -> Self:
        keys = (settings.namespaces, settings.service_accounts, settings.requesters)
        return cls(settings, *(matcher(patterns or ["*"]) for patterns in keys))


def accelerators_of(settings: PolicySettings) -> Accelerators:
    return Accelerators({name: changes.as_written() for name, changes in settings.accelerators.items()})


def declared_pool(settings: PoolSettings) -> Pool:
    shared = {key: value for key, value in settings.labels.items() if key in ALWAYS_SHARED}
    return Pool(
        settings.name,
        settings.accelerator,
        settings.instance_types,
        {key: value for key, value in settings.labels.items() if key not in shared},
        shared | settings.shared_labels,
        settings.taints,
        settings.reserved_taints,
        dict(settings.resources),
        settings.namespaces,
        settings.efa == "auto",
        settings.hugepages,
    )


@dataclass(frozen=True, eq=False)
class Policy:
    """It never changes: a reload or a new pool builds another. `webhook.policy.load` checks its settings."""

    settings: PolicySettings = field(default_factory=PolicySettings)
    own_namespace: str = ""
    inventory: Inventory = field(default_factory=Inventory)

    def __post_init__(self) -> None:
        _ = self.index  # now, and not while the first pod waits

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.settings, self.own_namespace, self.inventory)

    @cached_property
    def accelerators(self) -> Accelerators:
        return accelerators_of(self.settings)

    @cached_property
    def declared_pools(self) -> tuple[Pool, ...]:
        return tuple(map(declared_pool, self.settings.pools))

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        return self.declared_pools + self.inventory.pools

    @cached_property
    def cpu_places(self) -> tuple[NodeTemplate, ...]:
        """Where a fenced pod could go, the likeliest first."""
        places = [place for place in self.inventory.places if self.inventory.seen and not place.accelerator]
        places = [place for place in places if not (place.karpenter and place.karpenter.switched_off)]
        return tuple(sorted(places, key=lambda place: (place.source is Source.REMEMBERED, bool(place.taints))))

    @cached_property
    def likely_pools(self) -> LikelyPools:
        return LikelyPools()

    @cached_property
    def without_remembered_pools(self) -> "Policy":
        """A remembered group may be gone, so it never causes a denial."""
        pools = tuple(pool for pool in self.inventory.pools if pool.source is not Source.REMEMBERED)
        return replace(self, inventory=self.inventory._replace(pools=pools)) if self.index.remembered else self

    @property
    def declared(self) -> Declared:
        return Declared(self.declared_pools, self.accelerators)

    def inventory_of(self, snapshot: Snapshot, nodes: list[Node], remembered: Sequence[Seen] = ()) -> Inventory:
        found = discover(self.declared, snapshot, nodes, remembered)
        if not self.settings.discovery:  # a fence and the scan still ask where a pod could run
            return Inventory(found.karpenter, places=found.places, cpu_locations=found.cpu_locations, seen=found.seen)
        return found if self.steering == "declared" else found._replace(drift=())

    @property
    def steering(self) -> Literal["open", "declared"]:
        return self.settings.steering

    @cached_property
    def index(self) -> ShapeIndex:
        return ShapeIndex(self.accelerators, self.pools)

    @cached_property
    def excluded_namespaces(self) -> frozenset[str]:
        return frozenset([*EXCLUDED_NAMESPACES, *self.settings.excluded_namespaces, self.own_namespace]) - {""}

    @cached_property
    def exemptions(self) -> tuple[Exemption, ...]:
        return tuple(map(Exemption.of, self.settings.exemptions))

    @cached_property
    def with_automatic_efa(self) -> Shapes:
        return self.index.of_pools(pool for pool in self.pools if pool.efa_auto)

    @cached_property
    def with_hugepages(self) -> Shapes:
        return self.index.of_pools(pool for pool in self.pools if pool.hugepages)

    @cached_property
    def pool_types(self) -> frozenset[str]:
        """The instance types that are all that identifies a pool."""
        return frozenset(name for pool in self.pools if not pool.labels for name in pool.instance_types)

    @cached_property
    def pool_labels(self) -> Mapping[str, set[str]]:
        """For each key, the values that only accelerator nodes have."""
        values: dict[str, set[str]] = {}
        for key, value in chain(
            *(pool.labels.items() for pool in self.pools), sorted(self.inventory.accelerator_labels)
        ):
            values.setdefault(key, set()).add(value)
        return values

    @cached_property
    def _reservations(self) -> list[tuple[Test, Shapes]]:
        return [(matcher(pool.namespaces), self.index.of_pools([pool])) for pool in self.pools if pool.namespaces]

    def closed_to(self, namespace: str) -> Shapes:
        """The shapes of the pools that are for other namespaces."""
        return self.derived(_closed_to, namespace) if self._reservations else 0

    @cached_property
    def _kept(self) -> dict[object, Any]:
        return {}

    def derived(self, build: Callable[..., T], *arguments: object) -> T:
        """`build(policy, *arguments)`, worked out once. The result is shared, so it must be immutable."""
        kept, key = self._kept, (build, arguments)
        try:
            result: T = kept[key]
        except KeyError:
            if len(kept) >= _MOST_KEPT:
                kept.clear()
            result = kept[key] = build(self, *arguments)
        return result

    def expected_shapes(self, accelerator: Accelerator) -> Shapes:
        """Its pools. Where none is declared, a group at zero nodes may also be of any conventional shape."""
        own = self.index.of([accelerator])
        return own & self.index.in_pools if own & self.index.declared else own

    @cached_property
    def _pools_by_nodepool(self) -> Mapping[str, list[Pool]]:
        """The pools that a NodePool's node can be in, under its name. Those for any other node are under ""."""
        names = {"", *(pool.nodepool for pool in self.pools)}
        return {name: [pool for pool in self.pools if pool.nodepool in ("", name)] for name in names}

    def _pools_for(self, node: Node) -> list[Pool]:
        by_nodepool = self._pools_by_nodepool
        return by_nodepool.get(node.labels.get(NODEPOOL_LABEL, ""), by_nodepool[""])

    def pool_of(self, node: Node) -> Pool | None:
        return pool_of(node, self._pools_for(node))

    def accelerator_of(self, node: Node) -> Accelerator | None:
        return accelerator_of(node, self._pools_for(node), self.accelerators)


def with_discovery(policy: Policy, snapshot: Snapshot, remembered: Sequence[Seen] = ()) -> Policy:
    return replace(policy, inventory=policy.inventory_of(snapshot, snapshot.nodes(), remembered))


def _closed_to(policy: Policy, namespace: str) -> Shapes:
    return sum(shapes for allows, shapes in policy._reservations if not allows(namespace))


def describe_pool(pool: Pool) -> Json:
    return {
        "name": pool.name,
        "accelerator": pool.accelerator,
        "instanceTypes": list(pool.instance_types),
        "labels": dict(pool.labels),
        "sharedLabels": dict(pool.shared_labels),
        "taints": list(map(str, pool.taints)),
        "reservedTaints": list(map(str, pool.reserved_taints)),
        "resources": dict(pool.resources),
        "namespaces": list(pool.namespaces),
        "efa": "auto" if pool.efa_auto else "off",
        "hugepages2Mi": pool.hugepages or None,
    }


def _last_seen(pool: Pool) -> Json:
    return {} if pool.last_seen is None else {"lastSeen": written(pool.last_seen)}


def describe_policy(policy: Policy) -> Json:
    inventory = policy.inventory
    return {
        "steering": policy.steering,
        "discovery": policy.settings.discovery,
        "karpenter": inventory.karpenter,
        "pools": [describe_pool(pool) | {"source": pool.source} | _last_seen(pool) for pool in policy.pools],
        "nodePools": [name for name, _ in inventory.nodepools],
        "cpuPools": list(dict.fromkeys(place.name for place in policy.cpu_places)),
        "remembered": [{"key": key, "lastSeen": written(seconds)} for key, seconds in inventory.last_seen],
        "undeclared": [drift.message for drift in inventory.drift],
        "notes": inventory.notes,
    }
