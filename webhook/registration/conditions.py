"""Which pods, updates and workloads the API server must send to the webhook, in CEL."""

from webhook.capacity.accelerators import EFA
from webhook.capacity.index import HARDWARE_KEYS
from webhook.capacity.pools import Source
from webhook.decision.record import RECORD
from webhook.kube.selectors import HOSTNAME
from webhook.policy.model import Policy
from webhook.registration.cel import HAS_TERMS, TERMS, all_of, any_of, fits, some, some_resource, strings

EVERY_POD = "true"


def could_act(policy: Policy, class_resources: tuple[str, ...]) -> str:
    """True for every pod that the policy could act on, apart from `fences_plain_pods`.

    It looks at names only, and so errs towards a call.
    """
    if (taint_keys := _taint_keys(policy)) is None:
        return EVERY_POD
    accelerators = policy.accelerators.all
    resources = [EFA, *policy.accelerators.resource_patterns, *class_resources]
    labels = [
        HOSTNAME,
        *HARDWARE_KEYS,
        *policy.pool_labels,
        *(it for each in accelerators for it in each.label_patterns),
    ]
    annotation = f"key.startsWith('accelgate.io/') || key in {strings(policy.accelerators.by_annotation)}"
    term = f"has(term.matchFields) || {some('term.matchExpressions', 'e', fits('e.key', labels))}"
    return any_of(
        [
            "has(object.spec.nodeName) || has(object.spec.resourceClaims)",
            some("object.spec.tolerations", "t", f"!has(t.key) || t.key in {strings(taint_keys)}"),
            some_resource(fits("name", resources)),
            some("object.metadata.annotations", "key", annotation),
            some("object.spec.nodeSelector", "key", fits("key", labels)),
            f"{HAS_TERMS} && {TERMS}.exists(term, {term})",
        ]
    )


def fences_plain_pods(policy: Policy) -> bool:
    """Whether a discovered pool has no taint, and plain pods have somewhere else to go."""
    inventory = policy.inventory
    return bool(inventory.cpu_pools) and not all(any(it.blocks for it in pool.all_taints) for pool in inventory.pools)


def _taint_keys(policy: Policy) -> set[str] | None:
    """A pod that tolerates none of these can't drift. None if a declared pool has no taint."""
    keys = set(policy.accelerators.by_taint_key)
    for pool in policy.pools:
        if not (blocking := [taint.key for taint in pool.all_taints if taint.blocks]):
            if pool.source is Source.POLICY:
                return None
        # A pod must tolerate all of a pool's taints to get there, so watching for one is enough.
        elif keys.isdisjoint(blocking):
            keys.add(blocking[0])
    return keys


def _changed(path: str) -> str:
    return f"object.{path} != oldObject.{path}"


# So removing a finalizer, relabelling or changing an image never waits for the webhook.
MOVES_A_POD = all_of(
    [
        "!has(oldObject.spec.nodeName)",
        any_of(_changed(f"spec.?{key}") for key in ("nodeSelector", "affinity", "tolerations")),
    ]
)
_IS_KEPT = some(
    "object.spec.tolerations",
    "t",
    " && ".join(f"t.?{key} == old.?{key}" for key in ("key", "operator", "value", "effect")),
)
REAPPLIES_A_POD = all_of(
    [
        f"has(oldObject.metadata.annotations) && '{RECORD}' in oldObject.metadata.annotations",
        any_of([_changed("spec.?affinity"), some("oldObject.spec.tolerations", "old", f"!({_IS_KEPT})")]),
    ]
)
# Nobody reads the warnings that a controller gets.
WRITES_A_TEMPLATE = all_of(
    [
        "!request.userInfo.username.startsWith('system:serviceaccount:kube-system:')",
        "request.userInfo.username != 'system:kube-controller-manager'",
        f"!({some('object.metadata.ownerReferences', 'owner', 'has(owner.controller) && owner.controller')})",
        any_of(["oldObject == null", _changed("spec.?template"), _changed("spec.?jobTemplate.?spec.?template")]),
    ]
)
