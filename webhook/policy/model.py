"""The prepared policy."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from webhook.kube import Json
from webhook.kube.selectors import INSTANCE_TYPE
from webhook.kube.snapshot import Node
from webhook.policy.accelerators import Accelerator, Accelerators, is_on, matcher
from webhook.policy.index import ShapeIndex, Shapes
from webhook.policy.pools import Pool, conventional_shapes, declared_shapes

# A cluster must be able to start these with the webhook down. The chart excludes the same ones.
EXCLUDED_NAMESPACES = ("kube-system", "calico-system", "tigera-operator", "cilium", "kube-flannel")

T = TypeVar("T")


class Exemption(NamedTuple):
    reason: str
    tests: dict[str, Callable[[str], object]]  # by what they are applied to
    labels: dict[str, str]

    @classmethod
    def of(cls, data: Json) -> "Exemption":
        tests = {key: matcher(data[key]) for key in ("namespaces", "serviceAccounts", "requesters") if data.get(key)}
        return cls(data.get("reason", ""), tests, data.get("labels", {}))


class Policy:
    """Built from settings that `webhook.policy.load` has validated; with none, it is the default policy."""

    def __init__(self, settings: Json | None = None) -> None:
        self.settings = settings = settings or {}
        guard = settings.get("guard", {})
        self.reject_aimed: bool = guard.get("aimed", "reject") == "reject"
        self.reject_drifting: bool = guard.get("drifting", "fence") == "reject"
        self.self_declared_exemptions: bool = guard.get("selfDeclaredExemptions", True)
        self.excluded_namespaces = frozenset([*EXCLUDED_NAMESPACES, *settings.get("excludedNamespaces", ())])
        self.exemptions = [Exemption.of(data) for data in settings.get("exemptions", ())]
        self.accelerators = kinds = Accelerators(settings.get("accelerators", {}))
        self.pools = [Pool.of(data, kinds) for data in settings.get("pools", ())]

        shapes = [shape for kind in kinds.all for shape in conventional_shapes(kind)]
        shapes += [shape for pool in self.pools for shape in declared_shapes(pool, kinds)]
        self.index = index = ShapeIndex(shapes, kinds)
        self.efa_auto = index.where(lambda shape: shape.pool and shape.pool.efa_auto)
        self.with_hugepages = index.where(lambda shape: shape.pool and shape.pool.hugepages)
        self.pool_types = {name for pool in self.pools if not pool.labels for name in pool.instance_types}
        self.pool_labels: dict[str, set[str]] = {}
        self.conventional_with_pool_label: dict[str, Shapes] = defaultdict(int)
        for pool in self.pools:
            for key, value in pool.labels.items():
                self.pool_labels.setdefault(key, set()).add(value)
                self.conventional_with_pool_label[key] |= index.of_accelerator[pool.accelerator.name] & ~index.declared

        self._reservations = [
            (matcher(pool.namespaces), index.where(lambda shape, pool=pool: shape.pool is pool))  # type: ignore[misc]
            for pool in self.pools
            if pool.namespaces
        ]
        self.open_to = lru_cache(maxsize=1024)(self._open_to)
        self._derived = lru_cache(maxsize=512)(lambda build, *shapes: build(self, *shapes))

    def _open_to(self, namespace: str) -> Shapes:
        """The declared shapes that pods of this namespace may use."""
        return self.index.declared & ~sum(shapes for allows, shapes in self._reservations if not allows(namespace))

    def derived(self, build: Callable[..., T], *shapes: Shapes) -> T:
        """`build(policy, *shapes)`, kept: what follows from a set of pools alone is worked out once."""
        result: T = self._derived(build, *shapes)
        return result

    def exclude(self, namespace: str) -> None:
        self.excluded_namespaces |= {namespace}
        # The dry run's own process builds its policy from the settings.
        self.settings = self.settings | {"excludedNamespaces": sorted(self.excluded_namespaces)}

    def pool_of(self, node: Node) -> Pool | None:
        """Of the pools that fit a node, the one that says most about it."""
        pools = (pool for pool in self.pools if pool.has(node))
        return max(pools, key=lambda pool: (len(pool.labels), bool(pool.instance_types)), default=None)

    def accelerator_of(self, node: Node) -> Accelerator | None:
        """What kind of accelerator node this is, by the strongest evidence. A taint alone is none."""
        kinds = self.accelerators
        for resource, amount in node.devices.items():
            if amount > 0 and (kind := kinds.of_resource(resource)):
                return kind
        if pool := self.pool_of(node):
            return pool.accelerator
        if kind := kinds.of_instance_type(node.instance_type):
            return kind
        if kinds.is_cpu_hardware(INSTANCE_TYPE, node.instance_type):
            return None
        return next(
            (kind for key, value in node.labels.items() if (kind := kinds.of_label(key)) and is_on(value)), None
        )
