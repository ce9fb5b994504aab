"""EKS node groups, as the EKS API and eksctl spell them."""

from collections.abc import Iterator

from webhook.capacity.groups import Group, Scaling
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.schema import TAINTS
from webhook.kube.taints import Taint
from webhook.nodegroups.autoscaler import TAG, with_scaling
from webhook.nodegroups.gaps import Gaps, typed
from webhook.text import listed, quoted

NODEGROUP_LABEL = "eks.amazonaws.com/nodegroup"
IN_A_LAUNCH_TEMPLATE = "its instance type is in a launch template; give the output of `kubectl get nodes -o yaml`"

_EFFECTS = {"NO_SCHEDULE": "NoSchedule", "NO_EXECUTE": "NoExecute", "PREFER_NO_SCHEDULE": "PreferNoSchedule"}

_GROUP = {"instancesDistribution": {}, "instanceSelector": {"gpus": str, "neuron_devices": str}}


def eks_taints(written: object, field: str, gaps: Gaps) -> list[Taint]:
    taints = list(map(Taint.of, gaps.items("taints", written, TAINTS[0], field)))
    for taint in taints:
        if taint.effect not in _EFFECTS:
            raise InputError(f"{field}: {quoted(taint.effect)} is no effect; write one of {listed(_EFFECTS)}")
    return [taint._replace(effect=_EFFECTS[taint.effect]) for taint in taints]


def is_zero(size: object, field: str, gaps: Gaps) -> bool:
    text = gaps.text("other", size, field)
    try:
        return bool(text) and float(text) == 0
    except ValueError:
        raise InputError(f"{field} must be a whole number, but is {quoted(text)}") from None


def described_group(raw: Json) -> Group:
    """`raw` is what describe-nodegroup has under `nodegroup`."""
    typed(raw, {"scalingConfig": {}, "launchTemplate": {}}, "nodegroup")
    gaps = Gaps()
    name = gaps.text("name", raw.get("nodegroupName"), "nodegroupName")
    scaling = Scaling(
        is_zero(dig(raw, "scalingConfig", "minSize"), "scalingConfig.minSize", gaps),
        eks_labels=gaps.strings("labels", raw.get("labels"), "labels"),
        eks_taints=eks_taints(raw.get("taints"), "taints", gaps),
        eks_tags=gaps.strings("tags", raw.get("tags"), "tags", TAG),
        efa=None if raw.get("launchTemplate") else False,
    )
    group = Group(
        name or "nodegroup",
        gaps.items("types", raw.get("instanceTypes"), str, "instanceTypes"),
        scaling.eks_labels | ({NODEGROUP_LABEL: name} if name else {}),
        taints=scaling.eks_taints,
        gaps=gaps.found,
    )
    if not group.instance_types:
        group.doubt = IN_A_LAUNCH_TEMPLATE
    return with_scaling(group, scaling)


def eksctl_groups(config: Json) -> Iterator[Group]:
    typed(config, {"nodeGroups": [_GROUP], "managedNodeGroups": [_GROUP]}, "")
    for section in ("nodeGroups", "managedNodeGroups"):
        for position, raw in enumerate(config.get(section) or ()):
            yield _group(raw, f"{section}[{position}]", section == "managedNodeGroups", dig(config, "metadata", "tags"))


def _group(raw: Json, field: str, managed: bool, cluster_tags: object) -> Group:
    gaps = Gaps()

    def is_true(key: str) -> bool:
        return gaps.text("other", raw.get(key), f"{field}.{key}").lower() in ("true", "yes", "on", "y")

    name = gaps.text("name", raw.get("name"), f"{field}.name")
    labels = gaps.strings("labels", raw.get("labels"), f"{field}.labels")
    taints = _taints(raw.get("taints"), f"{field}.taints", gaps)
    tags = gaps.strings("tags", cluster_tags, "metadata.tags", TAG)
    tags |= gaps.strings("tags", raw.get("tags"), f"{field}.tags", TAG)

    minimum = "desiredCapacity" if raw.get("minSize") is None else "minSize"  # eksctl's default
    scaling = Scaling(
        is_zero(raw.get(minimum), f"{field}.{minimum}", gaps),
        propagated=is_true("propagateASGTags"),
        efa=is_true("efaEnabled") or (None if raw.get("launchTemplate") else False),
    )
    if managed:
        scaling.eks_labels, scaling.eks_taints, scaling.eks_tags = labels, taints, tags
    if scaling.propagated or not managed:
        scaling.tags = tags | (_propagated_tags(labels, taints) if scaling.propagated else {})

    name_labels = ["alpha.eksctl.io/nodegroup-name", *([NODEGROUP_LABEL] if managed else [])] if name else []
    group = Group(
        name or field.replace("[", "-").rstrip("]"),
        _instance_types(raw, field, gaps),
        labels | dict.fromkeys(name_labels, name),
        taints=taints,
        gaps=gaps.found,
    )
    if not group.instance_types:
        _explain_missing_types(group, raw)
    return with_scaling(group, scaling)


def _instance_types(raw: Json, field: str, gaps: Gaps) -> list[str]:
    if mixed := dig(raw, "instancesDistribution", "instanceTypes"):
        return gaps.items("types", mixed, str, f"{field}.instancesDistribution.instanceTypes")
    if raw.get("instanceTypes"):
        return gaps.items("types", raw["instanceTypes"], str, f"{field}.instanceTypes")
    single = gaps.text("types", raw.get("instanceType"), f"{field}.instanceType")
    return [] if single in ("", "mixed") else [single]


def _taints(written: object, field: str, gaps: Gaps) -> list[Taint]:
    if not isinstance(written, dict):
        return list(map(Taint.of, gaps.items("taints", written, TAINTS[0], field)))
    pairs = ((key, text.rpartition(":")) for key, text in gaps.strings("taints", written, field).items())
    return [Taint(key, value, effect) for key, (value, _, effect) in pairs]


def _propagated_tags(labels: dict[str, str], taints: list[Taint]) -> dict[str, str]:
    """As eksctl writes them: a taint's tag has no effect in it."""
    of_labels = {f"{TAG}label/{key}": value for key, value in labels.items()}
    return of_labels | {f"{TAG}taint/{taint.key}": taint.value or "" for taint in taints}


def _explain_missing_types(group: Group, raw: Json) -> None:
    for key, accelerator in (("gpus", "nvidia"), ("neuron_devices", "neuron")):
        if dig(raw, "instanceSelector", key) not in (None, "0"):
            group.accelerator = accelerator
    if raw.get("instanceSelector") and dig(raw, "instanceSelector", "gpus") != "0":
        group.doubt = "instanceSelector picks its instance types; give the output of `eksctl create cluster --dry-run`"
    elif raw.get("launchTemplate"):
        group.doubt = IN_A_LAUNCH_TEMPLATE
