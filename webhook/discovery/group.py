"""A node group, whichever tool described it."""

from dataclasses import dataclass, field
from typing import Literal

from webhook.kube.taints import Taint

Topic = Literal["name", "types", "labels", "taints", "tags", "other"]


@dataclass
class Scaling:
    """What cluster-autoscaler can learn of an Auto Scaling group without seeing one of its nodes."""

    to_zero: bool = False
    tags: dict[str, str] = field(default_factory=dict)  # of the Auto Scaling group
    # What EKS says of a managed group, to an autoscaler that may ask.
    eks_labels: dict[str, str] = field(default_factory=dict)
    eks_taints: list[Taint] = field(default_factory=list)
    eks_tags: dict[str, str] = field(default_factory=dict)
    propagated: bool = False  # eksctl's propagateASGTags wrote the tags for its labels and taints
    efa: bool | None = None  # whether its nodes get EFA interfaces, if that is known


@dataclass
class Group:
    name: str
    instance_types: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    known_labels: dict[str, str] = field(default_factory=dict)  # those that the autoscaler knows at zero nodes
    taints: list[Taint] = field(default_factory=list)
    resources: dict[str, int] = field(default_factory=dict)
    accelerator: str = ""  # where something other than its instance types says so
    possible_labels: list[tuple[str, str]] = field(default_factory=list)  # on some of its nodes; "*" is any value
    cpu_only: bool = False
    has_cpu_types: bool = False  # besides those listed
    tolerate: frozenset[str] = frozenset()  # the keys of the foreign taints that are no reservation
    efa_auto: bool = False
    notes: list[str] = field(default_factory=list)  # shown if it has accelerators
    doubt: str = ""  # shown if no accelerator is found
    # Only files have these.
    place: str = ""
    scaling: Scaling | None = None
    gaps: dict[Topic, list[str]] = field(default_factory=dict)  # the values that the file doesn't give
