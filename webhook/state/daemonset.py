"""A DaemonSet as the rules see it: its pod template, and the nodes that the template allows."""

from typing import NamedTuple

from webhook.kube.wire import PodSpec
from webhook.state.constraints import Constraints
from webhook.state.workload import Workload


class DaemonSet(NamedTuple):
    namespace: str
    name: str
    spec: PodSpec  # of its pods
    constraints: Constraints

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def workload(self) -> Workload:
        return Workload("DaemonSet", self.namespace, self.name)
