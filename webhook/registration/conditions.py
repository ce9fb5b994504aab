"""Which pods, updates and workloads the API server must send to the webhook: its rules and matchConditions."""

from webhook import limits
from webhook.capacity.instances import EFA, HARDWARE_KEYS
from webhook.capacity.pools import Source
from webhook.decision.record import FENCE, RECORD
from webhook.kube import Json
from webhook.kube.selectors import HOSTNAME
from webhook.policy.model import Policy
from webhook.registration.cel import (
    HAS_TERMS,
    TERMS,
    all_of,
    any_of,
    fits,
    is_short,
    match_condition,
    some,
    some_resource,
    strings,
)

EVERY_POD = "true"
# The API server calls again only a webhook that it has called, and a later one may add a GPU to a pod that we fenced.
# The entry of a soft fence ends in the same word.
_FENCED = f"object.metadata.?annotations[?'{RECORD}'].orValue('').contains('{FENCE}=')"
_EVERY_POD_TOLERATES = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
# A DaemonSet's pods are never denied.
_WORKLOADS = {
    "": ["replicationcontrollers"],
    "apps": ["deployments", "replicasets", "statefulsets"],
    "batch": ["cronjobs", "jobs"],
}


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
        *(policy.pool_labels if is_short(policy.pool_labels) else ["*"]),
        *(it for each in accelerators for it in each.label_patterns),
    ]
    taint = (
        f"t.key in {strings(taint_keys)}" if is_short(taint_keys) else f"!(t.key in {strings(_EVERY_POD_TOLERATES)})"
    )
    annotation = f"key.startsWith('accelgate.io/') || key in {strings(policy.accelerators.by_annotation)}"
    term = f"has(term.matchFields) || {some('term.matchExpressions', 'e', fits('e.key', labels))}"
    return any_of(
        [
            "has(object.spec.nodeName) || has(object.spec.resourceClaims)",
            some("object.spec.tolerations", "t", f"!has(t.key) || {taint}"),
            some_resource(fits("name", resources)),
            some("object.metadata.annotations", "key", annotation),
            some("object.spec.nodeSelector", "key", fits("key", labels)),
            f"{HAS_TERMS} && {TERMS}.exists(term, {term})",
        ]
    )


def fences_plain_pods(policy: Policy) -> bool:
    """Whether a discovered pool has no taint, and plain pods have somewhere else to go."""
    inventory = policy.inventory
    return bool(policy.cpu_templates) and not all(any(it.blocks for it in pool.all_taints) for pool in inventory.pools)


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
        any_of(
            [
                _changed("spec.?affinity"),
                _changed("spec.?nodeSelector"),
                some("oldObject.spec.tolerations", "old", f"!({_IS_KEPT})"),
            ]
        ),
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


def _rule(group: str, resources: list[str], *operations: str) -> Json:
    return {
        "apiGroups": [group],
        "apiVersions": ["v1"],
        "resources": resources,
        "operations": list(operations),
        "scope": "Namespaced",
    }


def webhook_fields(name: str, needs: list[Json]) -> Json:
    """With no needs, every pod's creation is sent, and nothing else.

    The chart gives only the webhooks for that their rules, so that the others never exist without their condition.
    """
    expressions = dict.fromkeys(each.get("sent", EVERY_POD) for each in needs)
    sent = any_of(expressions) if needs and EVERY_POD not in expressions else ""
    if len(sent) > limits.CEL_SENT_CHARACTERS:
        sent = ""
    match name.partition("-")[0]:
        case "update" if needs:
            changes = any_of([MOVES_A_POD, REAPPLIES_A_POD]) if ".mutate." in name else MOVES_A_POD
            return _calls([_rule("", ["pods"], "UPDATE")], "placement-changes", changes)
        case "workloads" if needs:
            rules = [_rule(group, resources, "CREATE", "UPDATE") for group, resources in _WORKLOADS.items()]
            return _calls(rules, "template-changes", WRITES_A_TEMPLATE)
        # These webhooks always fail open: somebody's new NodePool must not make every pod depend on us.
        case "plain" if sent and any(each.get("plain") for each in needs):
            return _calls([_rule("", ["pods"], "CREATE")], "every-other-pod", any_of([f"!({sent})", _FENCED]))
        case "update" | "workloads" | "plain":
            return {"rules": [], "matchConditions": []}
    # The first release's chart rendered a condition of this name, so a rollback to it replaces ours.
    return {"matchConditions": [match_condition("policy-could-act", sent)] if sent else []}


def _calls(rules: list[Json], name: str, expression: str) -> Json:
    return {"rules": rules, "matchConditions": [match_condition(name, expression)]}
