"""EKS managed node groups, as the EKS API spells them: `aws eks describe-nodegroup`, and in other words Terraform."""

from webhook.discovery.group import Group, Scaling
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
