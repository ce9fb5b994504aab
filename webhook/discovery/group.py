"""A node group, whichever tool described it."""

from dataclasses import dataclass, field

from webhook.kube.taints import Taint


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
