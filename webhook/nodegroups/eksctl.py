"""eksctl ClusterConfigs, and what cluster-autoscaler knows of their groups at zero nodes."""

from collections.abc import Iterator

from webhook.discovery.group import Group
from webhook.kube import Json, dig
from webhook.kube.schema import STRINGS, TAINTS, conform
from webhook.kube.taints import EFFECTS, Taint
from webhook.manifests.objects import Object
from webhook.policy.accelerators import EFA, Accelerators
from webhook.policy.instances import find_instance
from webhook.text import listed, quoted

_TAG = "k8s.io/cluster-autoscaler/node-template/"
_GROUP = {
    **dict.fromkeys(("name", "instanceType", "minSize", "efaEnabled", "propagateASGTags"), str),
    "instanceTypes": [str],
    "instancesDistribution": {"instanceTypes": [str]},
    "instanceSelector": {"gpus": str, "neuron_devices": str},
    "labels": STRINGS,
    "tags": STRINGS,
}


def eksctl_groups(config: Object, accelerators: Accelerators) -> Iterator[Group]:
    config.conform({"nodeGroups": [_GROUP], "managedNodeGroups": [_GROUP]})
    for section in ("nodeGroups", "managedNodeGroups"):
        for position, raw in enumerate(config.raw.get(section) or ()):
            yield _group(raw, f"{section}[{position}]", section == "managedNodeGroups", accelerators)


def _is_true(value: str | None) -> bool:
    return (value or "").lower() in ("true", "yes", "on", "y")


def _group(raw: Json, field: str, managed: bool, accelerators: Accelerators) -> Group:
    single = [raw["instanceType"]] if raw.get("instanceType") not in (None, "", "mixed") else []
    group = Group(
        raw.get("name") or field.replace("[", "-").rstrip("]"),
        dig(raw, "instancesDistribution", "instanceTypes") or raw.get("instanceTypes") or single,
        {key: value or "" for key, value in (raw.get("labels") or {}).items()},
        taints=_taints(raw.get("taints"), f"{field}.taints"),
    )
    # A managed group is described to the autoscaler by EKS; an unmanaged one only by its tags.
    _read_tags(group, raw.get("tags") or {}, described=managed or _is_true(raw.get("propagateASGTags")))
    if not group.instance_types:
        _explain_missing_types(group, raw)
    _check_resources(group, raw, accelerators)
    return group


def _taints(written: object, field: str) -> list[Taint]:
    if not isinstance(written, dict):
        return [Taint.of(each) for each in conform(written, TAINTS, field, lambda _field: None) or ()]
    pairs = (
        (key, (text or "").rpartition(":"))
        for key, text in conform(written, STRINGS, field, lambda _field: None).items()
    )
    return [Taint(key, value, effect) for key, (value, _, effect) in pairs]


def _tagged(tags: Json, kind: str) -> dict[str, str]:
    prefix = f"{_TAG}{kind}/"
    return {key.removeprefix(prefix): value or "" for key, value in tags.items() if key.startswith(prefix)}


def _read_tags(group: Group, tags: Json, described: bool) -> None:
    label_tags, told = _tagged(tags, "label"), []
    group.known_labels = {
        key: value for key, value in group.labels.items() if described or label_tags.get(key) == value
    }
    if unknown := group.labels.keys() - group.known_labels.keys():
        group.notes.append(
            f"left out the labels {listed(sorted(unknown), 8)}, which the autoscaler doesn't know at zero nodes; "
            f"add {_TAG}label/KEY tags with their values, or set propagateASGTags: true"
        )
    for key, text in _tagged(tags, "taint").items():
        value, colon, effect = text.partition(":")
        faults = (
            []
            if colon and effect in EFFECTS
            else [f"is malformed ({quoted(text)} is not VALUE:EFFECT), so it is ignored"]
        )
        faults += (
            []
            if any(taint.key == key for taint in group.taints)
            else ["names a key that is not among the group's taints"]
        )
        if faults:
            group.notes.append(f"the tag {_TAG}taint/{key} {', and '.join(faults)}; correct or remove it")
        told.append(Taint(key, value, effect))
    for taint in group.taints:
        if not described and taint not in told:
            tag = f'{_TAG}taint/{taint.key}: "{taint.value}:{taint.effect}"'
            group.notes.append(
                f"the autoscaler doesn't know the taint {taint} at zero nodes; add the missing tag {tag}"
            )
    for name, amount in _tagged(tags, "resources").items():
        if "/" in name and amount.isascii() and amount.isdigit() and len(amount) < 9:
            group.resources[name] = int(amount)


def _explain_missing_types(group: Group, raw: Json) -> None:
    for key, accelerator in (("gpus", "nvidia"), ("neuron_devices", "neuron")):
        if dig(raw, "instanceSelector", key) not in (None, "0"):
            group.accelerator = accelerator
    if raw.get("instanceSelector") and dig(raw, "instanceSelector", "gpus") != "0":
        group.doubt = "instanceSelector picks its instance types; give the output of `eksctl create cluster --dry-run`"
    elif raw.get("launchTemplate"):
        group.doubt = "its instance type is in a launch template; give the output of `kubectl get nodes -o yaml`"
    group.notes += [group.doubt] if group.doubt else []


def _check_resources(group: Group, raw: Json, accelerators: Accelerators) -> None:
    rows = [row for name in group.instance_types if (row := find_instance(name))]
    if len({row.devices for row in rows}) > 1:
        group.notes.append(
            "its types have different device counts, and the autoscaler takes "
            f"all to be {rows[0].name}; split the group"
        )
    scales_to_zero = raw.get("minSize") == "0"
    # The autoscaler derives no extended resource but this one.
    needed = {kind.resource for row in rows if (kind := accelerators.of_instance_type(row.name))} - {"nvidia.com/gpu"}
    for resource in sorted(needed - group.resources.keys()) if scales_to_zero else ():
        group.notes.append(f"it can't scale from zero for {resource}; add the missing tag {_TAG}resources/{resource}")
    if _is_true(raw.get("efaEnabled")):
        group.efa_auto = EFA in group.resources or not scales_to_zero
        if not group.efa_auto:
            group.notes.append(
                "left out efa: auto, as EFA pods couldn't scale it from zero; "
                f"add the missing tag {_TAG}resources/{EFA}"
            )
    elif any(row.efa_interfaces for row in rows) and not raw.get("launchTemplate"):
        group.resources.setdefault(EFA, 0)
