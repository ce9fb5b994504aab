"""Turns a node group into pools, one for each of its accelerators."""

import re
from collections.abc import Callable, Collection, Iterable

from webhook.discovery.group import Group
from webhook.kube.taints import Taint
from webhook.policy.accelerators import EFA_TAINT_KEYS, Accelerators, is_on
from webhook.policy.pools import ALWAYS_SHARED, GROUP_LABELS, Pool

SPEAKS_OF_ACCELERATORS = re.compile(r"gpu|nvidia|neuron|trainium|inferentia|accelerat|gaudi|tpu", re.IGNORECASE)
# CPU groups that we can't see are likely to have these too.
GENERAL_PURPOSE = re.compile(r"spot|demand|lifecycle|capacity|zone|env|team|cluster|owner|cost", re.IGNORECASE)

Labels = set[tuple[str, str]]


def types_by_accelerator(group: Group, accelerators: Accelerators) -> dict[str, list[str]]:
    if group.cpu_only or group.accelerator:
        return {} if group.cpu_only else {group.accelerator: group.instance_types}
    found: dict[str, list[str]] = {}
    for name in group.instance_types:
        if accelerator := accelerators.of_instance_type(name):
            found.setdefault(accelerator.name, []).append(name)
    if group.instance_types:
        return found
    hints = [accelerators.by_taint_key.get(taint.key) for taint in group.taints]
    hints += [accelerators.of_label(key) for key, value in group.labels.items() if is_on(value)]
    return next(({each.name: []} for each in hints if each), {})


def mixes_in_cpu_types(group: Group, accelerators: Accelerators) -> bool:
    return group.has_cpu_types or not (
        group.accelerator or all(map(accelerators.of_instance_type, group.instance_types))
    )


def cpu_labels(groups: Iterable[Group], accelerators: Accelerators) -> Labels:
    """The labels that CPU nodes have or may have. The value "*" stands for any."""
    return {
        pair
        for group in groups
        if mixes_in_cpu_types(group, accelerators) or not types_by_accelerator(group, accelerators)
        for pair in (*group.labels.items(), *group.possible_labels)
    }


def pools_of(
    group: Group, accelerators: Accelerators, on_cpu_nodes: Labels, also_own: Callable[[str, str], object] | None = None
) -> list[Pool]:
    """`also_own` can vouch that a label is the group's alone, where neither its name nor its value says so."""

    def is_own(key: str, value: str) -> bool:
        if key in ALWAYS_SHARED or not on_cpu_nodes.isdisjoint({(key, value), (key, "*")}) or not is_on(value):
            return False
        if GENERAL_PURPOSE.search(key):  # whatever its value, as in cluster-name=gpu-cluster
            return False
        telling = key in GROUP_LABELS or accelerators.of_label(key) or SPEAKS_OF_ACCELERATORS.search(f"{key}={value}")
        return bool(telling or (also_own and also_own(key, value)))

    by_accelerator = types_by_accelerator(group, accelerators)
    labels = {key: value for key, value in group.known_labels.items() if is_own(key, value)}
    opened = [taint for taint in group.taints if not _is_reservation(taint, group, by_accelerator, accelerators)]
    return [
        Pool(
            group.name if len(by_accelerator) == 1 else f"{group.name}-{accelerator}",
            accelerator,
            tuple(types),
            labels,
            {key: value for key, value in group.known_labels.items() if key not in labels},
            tuple(opened),
            tuple(taint for taint in group.taints if taint not in opened),
            group.resources,
            efa_auto=group.efa_auto,
        )
        for accelerator, types in by_accelerator.items()
    ]


def _is_reservation(taint: Taint, group: Group, own: Collection[str], accelerators: Accelerators) -> bool:
    accelerator = accelerators.by_taint_key.get(taint.key)
    return not (taint.key in EFA_TAINT_KEYS or taint.key in group.tolerate or (accelerator and accelerator.name in own))
