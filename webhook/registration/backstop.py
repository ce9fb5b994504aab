"""The backstop: what the API server denies by itself while no replica answers.

It is one-sided. Each rule is a part of the engine's `aim`, and whatever CEL can't be sure of is let through.
"""

import json
from collections.abc import Iterable, Iterator

from webhook import limits
from webhook.capacity.accelerators import NO_DEVICE, OFF
from webhook.capacity.instances import CATEGORY_KEYS, FAMILY_KEYS, HARDWARE_KEYS, HYPERPOD_PREFIX, TYPE_KEYS
from webhook.decision.exemptions import (
    AFFINITY_ASSISTANT,
    ALLOW,
    KUEUE_LABELS,
    MOUNTPOINT_NAMESPACE,
    VALIDATOR,
    ask_to_be_allowed,
)
from webhook.decision.guard import TRY_REDIRECT
from webhook.decision.record import RECORD
from webhook.decision.view import DAEMONSET_REQUESTERS
from webhook.kube import Json
from webhook.kube.selectors import HOSTNAME, TERMS_FIELD, Requirement
from webhook.policy.model import Policy
from webhook.policy.settings import ExemptionSettings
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

_MOST_CONDITIONS = 64  # that the API server takes
_REQUESTER, _ACCOUNT = "request.userInfo.username", "object.spec.?serviceAccountName.orValue('default')"
_LABELS, ANNOTATIONS = "object.metadata.labels", "object.metadata.annotations"
_IS_OWNED_BY_A_DAEMONSET = some("object.metadata.ownerReferences", "owner", "owner.kind == 'DaemonSet'")

FROM_A_DAEMONSET = f"{_REQUESTER} in {strings(DAEMONSET_REQUESTERS)} && {_IS_OWNED_BY_A_DAEMONSET}"
FROM_A_KUBELET = f"{_REQUESTER}.startsWith('system:node:')"
# Annotations may have 256 KiB in all. CEL counts characters, and one can take four bytes.
MAY_LACK_ROOM_FOR_A_MARK = (
    f"has({ANNOTATIONS}) && {ANNOTATIONS}.map(key, size(key) + size({ANNOTATIONS}[key])).sum() > 60000"
)


def backstop(policy: Policy, class_resources: tuple[str, ...]) -> Json:
    """The condition under which it denies a pod, and the validations that name the field."""
    selects = "only accelerator nodes meet it"
    rules = [
        (
            some(
                "object.spec.nodeSelector",
                "key",
                _only_on_accelerator_nodes("key", "object.spec.nodeSelector[key]", policy),
            ),
            "spec.nodeSelector",
            selects,
        ),
        (_aimed_terms(policy), TERMS_FIELD, selects),
    ]
    if policy.settings.guard.aimed == "reject":
        rules.append((_aimed_toleration(policy), "spec.tolerations", "the pod tolerates an accelerator's taint"))
    choices = f"remove this field, request a device, or {ask_to_be_allowed(policy)}"
    fix = f"The pod requests no accelerator: {choices}. {TRY_REDIRECT}"
    return {
        "denies": all_of(
            [any_of(rule for rule, _, _ in rules), f"!({any_of(_reasons_to_pass(policy, class_resources))})"]
        ),
        "validations": [
            {"expression": f"!({rule})", "message": f"{field}: {cause}. {fix}", "reason": "Forbidden"}
            for rule, field, cause in rules
        ],
    }


def backstop_fields(needs: list[Json], key: str = "backstop") -> Json:
    """It denies a pod only if every replica would. `key` says which of the two policies is meant."""
    backstops = [each.get(key) for each in needs]
    if not backstops or not all(backstops) or len(backstops) > _MOST_CONDITIONS:
        return {"matchConditions": [], "validations": []}
    denies = dict.fromkeys(each["denies"] for each in backstops if each)
    return {
        "matchConditions": [match_condition(f"surely-aimed-{number}", each) for number, each in enumerate(denies)],
        "validations": needs[0][key]["validations"],
    }


def _reasons_to_pass(policy: Policy, class_resources: tuple[str, ...]) -> Iterator[str]:
    accelerators, self_declared = policy.accelerators, policy.settings.guard.self_declared_exemptions
    # The mutating call leaves its record on a pod that the webhook will deny, so that the denial is the webhook's own.
    annotations = [
        RECORD,
        *accelerators.by_annotation,
        *accelerators.by_count_annotation,
        *([ALLOW] if self_declared else []),
    ]
    yield some(ANNOTATIONS, "key", f"key in {strings(annotations)}")
    yield "has(object.spec.nodeName) || has(object.spec.resourceClaims)"
    devices = [*accelerators.resource_patterns, *class_resources, *policy.inventory.device_resources]
    is_device = f"{fits('name', devices)} && !(name in {strings(NO_DEVICE)})"
    yield some_resource(f"{is_device} && string(amounts[name]) != '0'")
    yield f"request.namespace in {strings([*policy.excluded_namespaces, MOUNTPOINT_NAMESPACE])}"
    yield from (FROM_A_DAEMONSET, FROM_A_KUBELET, MAY_LACK_ROOM_FOR_A_MARK)
    yield f"{_ACCOUNT} == '{VALIDATOR}'"
    if self_declared:
        yield some(_LABELS, "key", f"key in {strings(KUEUE_LABELS)}")
        yield _is_labelled(*AFFINITY_ASSISTANT)
    yield from map(_exempts, policy.settings.exemptions)


def _exempts(exemption: ExemptionSettings) -> str:
    patterns = {
        "request.namespace": exemption.namespaces,
        _ACCOUNT: exemption.service_accounts,
        _REQUESTER: exemption.requesters,
    }
    labels = [_is_labelled(key, value) for key, value in exemption.labels.items()]
    return all_of([*(fits(text, each) for text, each in patterns.items() if each), *labels])


def _is_labelled(key: str, value: str) -> str:
    return f"object.metadata.?labels[?{json.dumps(key)}] == optional.of({json.dumps(value)})"


def _is_device_label(key: str, policy: Policy) -> str:
    patterns = [pattern for each in policy.accelerators.all for pattern in each.label_patterns]
    return f"{fits(key, patterns)} && !({key} in {strings([HOSTNAME, *HARDWARE_KEYS])})"


def _has_label(key: str, keys: Iterable[str], value: str, values: Iterable[str]) -> str:
    return f"{key} in {strings(keys)} && {value} in {strings(values)}"


def _only_on_accelerator_nodes(key: str, value: str, policy: Policy) -> str:
    accelerators = policy.accelerators
    types = [*accelerators.by_type, *(HYPERPOD_PREFIX + name for name in accelerators.by_type)]
    known: list[tuple[Iterable[str], Iterable[str]]] = [
        (TYPE_KEYS, [*filter(accelerators.of_instance_type, types), *policy.pool_types]),
        (FAMILY_KEYS, accelerators.by_family),
        (CATEGORY_KEYS, accelerators.by_category),
    ]
    listed = [_has_label(key, keys, value, values) for keys, values in known if values]
    # Leaving a pool's label out only lets more pods through. Those of declared pools come first.
    room = limits.CEL_LIST_CHARACTERS
    for label, values in policy.pool_labels.items():
        if label != HOSTNAME and len(test := _has_label(key, [label], value, values)) <= room:
            listed.append(test)
            room -= len(test)
    return f"({any_of([*listed, f'{_is_device_label(key, policy)} && !({value}.lowerAscii() in {strings(OFF)})'])})"


def _aimed_terms(policy: Policy) -> str:
    markers = [key for key in policy.pool_labels if key.endswith(".present")]
    is_aimed = _only_on_accelerator_nodes("e.key", "value", policy)
    aimed = any_of(
        [
            f"e.operator == 'In' && has(e.values) && e.values.all(value, {is_aimed})",
            f"e.operator in ['Exists', 'Gt'] && {_is_device_label('e.key', policy)}",
            *([f"e.operator == 'Exists' && e.key in {strings(markers)}"] if markers else []),
        ]
    )
    every_term = (
        f"{TERMS}.all(t, has(t.matchExpressions) ? t.matchExpressions.exists(e, {aimed}) : !has(t.matchFields))"
    )
    return f"{HAS_TERMS} && {TERMS}.exists(t, has(t.matchExpressions)) && {every_term}"


def _aimed_toleration(policy: Policy) -> str:
    """Unless the API server added it for a request of zero, or the pod's selection might rule the nodes out."""
    exact = "t.?operator == optional.of('Exists') && t.?effect == optional.of('NoSchedule')"
    aimed = f"has(t.key) && t.key in {strings(policy.accelerators.by_taint_key)}"
    by_selector = _rules_nothing_out("key", "'In'", "[object.spec.nodeSelector[key]]", policy)
    by_term = f"t.matchExpressions.all(e, {_rules_nothing_out('e.key', 'e.operator', 'e.values', policy)})"
    return all_of(
        [
            some("object.spec.tolerations", "t", f"{aimed} && !({exact} && {some_resource('name == t.key')})"),
            f"!has(object.spec.nodeSelector) || object.spec.nodeSelector.all(key, {by_selector})",
            f"!({HAS_TERMS}) || {TERMS}.exists(t, has(t.matchExpressions) && !has(t.matchFields) && {by_term})",
        ]
    )


def _rules_nothing_out(key: str, operator: str, values: str, policy: Policy) -> str:
    """Whether a requirement leaves every shape possible."""
    index = policy.index
    is_no_pin = f"({key} != '{HOSTNAME}' || {operator} != 'In')"
    harmless = [f"{operator} == 'Exists'"]
    if is_short(known_keys := [*index.label_keys, *HARDWARE_KEYS]):
        harmless.append(f"!({key} in {strings(known_keys)}) && {is_no_pin}")
    if index.meeting([Requirement("kubernetes.io/os", "In", ("linux",))]).possibly == index.all:
        harmless.append(f"{key} == 'kubernetes.io/os' && {operator} == 'In' && 'linux' in {values}")
    return all_of([f"!({_is_device_label(key, policy)})", any_of(harmless)])
