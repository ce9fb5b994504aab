"""Which pods' devices surely did nothing, by the metrics of dcgm-exporter and neuron-monitor."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from webhook.capacity.accelerators import MIG_PREFIX
from webhook.cost.prometheus import Prometheus, Unanswered
from webhook.fixes import Gap
from webhook.state.accelerator_node import AcceleratorNode
from webhook.state.cluster_state import ClusterState
from webhook.state.devices import is_stuck, is_time_shared, overcount, requested_devices
from webhook.state.pod import Pod
from webhook.text import counted, listed

PROMETHEUS = "Prometheus"  # the kind of the gap that its failure leaves
PATIENCE_SECONDS = 20.0  # for all the queries together

_ENGINE, _GPU = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_GPU_UTIL"
_CORE, _EXECUTIONS = "neuroncore_utilization_ratio", "execution_status_total"
_CHECKS = 120  # moments in the window at which a series must have a recent sample
_RECENT_SECONDS = 150  # so that one missed scrape a minute apart is no gap

Labels = Mapping[str, str]


class _Exporter(NamedTuple):
    metrics: tuple[str, ...]
    labels: str  # that tell its series apart
    holder: Callable[[Labels], str]  # a pod's id, or an instance's
    device: Callable[[Labels], tuple[str, ...]]


def _pod_of(labels: Labels) -> str:
    """Prometheus renames a label that the scrape's target has too. The plain name is then the exporter's own."""
    return "/".join(labels.get(f"exported_{name}") or labels.get(name, "") for name in ("namespace", "pod"))


_EXPORTERS = {
    "nvidia": _Exporter(
        (_ENGINE, _GPU, "DCGM_FI_DEV_ENC_UTIL", "DCGM_FI_DEV_DEC_UTIL"),
        "namespace, pod, exported_namespace, exported_pod, UUID, gpu, GPU_I_ID",
        _pod_of,
        lambda labels: (labels.get("UUID", ""), labels.get("gpu", ""), labels.get("GPU_I_ID", "")),
    ),
    "neuron": _Exporter(
        (_CORE, _EXECUTIONS),
        "instance_id, neuroncore",
        lambda labels: labels.get("instance_id", ""),
        lambda labels: (labels.get("neuroncore", ""),),
    ),
}


@dataclass
class _Device:
    worked: bool = False
    seen: set[str] = field(default_factory=set)  # the metrics that it has
    whole: set[str] = field(default_factory=set)  # those of them that have no gap


_Devices = dict[tuple[str, ...], _Device]


class Activity(NamedTuple):
    unused: frozenset[str] = frozenset()  # pods' ids
    window: float = 0
    gap: Gap | None = None  # what was not measured, and why


def measure(prometheus: Prometheus, window: float, state: ClusterState) -> Activity:
    """It makes two queries for each metric, however many pods there are."""
    # A younger pod's name may have been another's, as in a StatefulSet.
    old_enough = [
        (pod, each)
        for each in state.accelerator_nodes.values()
        for pod in each.users
        if state.now - (pod.started_at or state.now) >= window and not is_stuck(pod, state)
    ]
    names, deadline = {each.accelerator.name for _, each in old_enough}, time.monotonic() + PATIENCE_SECONDS
    try:
        read = {
            name: _read(prometheus, exporter, window, state.now, deadline)
            for name, exporter in _EXPORTERS.items()
            if name in names
        }
    except Unanswered as error:
        note = f"device activity is not measured, as Prometheus at {prometheus.url} failed: {error}"
        return Activity(gap=Gap(PROMETHEUS, error.forbidden, note))
    worked = {pod: _worked(pod, each, read.get(each.accelerator.name, {})) for pod, each in old_enough}
    unused = frozenset(pod.id for pod, answer in worked.items() if answer is False)
    unmeasured = [pod.id for pod, answer in worked.items() if answer is None]
    if not unmeasured:
        return Activity(unused, window)
    why = "a device is shared or claimed through DRA, or its series are missing or have gaps"
    if not any(read.values()):
        why = f"Prometheus at {prometheus.url} has no series of dcgm-exporter or neuron-monitor for them"
    note = f"device activity is not measured for {counted(len(unmeasured), 'pod')} ({listed(unmeasured, 3)}): {why}"
    return Activity(unused, window, Gap("DeviceActivity", False, note))


def _read(
    prometheus: Prometheus, exporter: _Exporter, window: float, now: float, deadline: float
) -> dict[str, _Devices]:
    holders: dict[str, _Devices] = defaultdict(lambda: defaultdict(_Device))

    def answers(expression: str) -> Iterator[tuple[_Device, float]]:
        for labels, value in prometheus.query(f"max by ({exporter.labels}) ({expression})", now, deadline):
            yield holders[exporter.holder(labels)][exporter.device(labels)], value

    for metric in exporter.metrics:
        for device, peak in answers(_peak(metric, math.ceil(window))):
            device.seen.add(metric)
            device.worked |= peak != 0
        for device, covered in answers(_coverage(metric, math.ceil(window))):
            if covered >= 1:
                device.whole.add(metric)
    return holders


def _peak(metric: str, window: int) -> str:
    """0 for a series that shows no work."""
    highest = f"max_over_time({metric}[{window}s])"
    if metric != _EXECUTIONS:
        return highest
    # A counter shows work when it changes, and when it begins above 0.
    return f"({highest} unless {metric} offset {window}s) or changes({metric}[{window}s])"


def _coverage(metric: str, window: int) -> str:
    """1 or more for a series that has samples all through the window."""
    step = math.ceil(window / _CHECKS)
    recent = max(step, min(_RECENT_SECONDS, window // 4))
    return f"count_over_time(count_over_time({metric}[{recent}s])[{window}s:{step}s]) / {window // step}"


def _worked(pod: Pod, each: AcceleratorNode, holders: Mapping[str, _Devices]) -> bool | None:
    """None if it wasn't measured. Neuron's series name no pod, so there the whole node answers for each."""
    is_neuron = each.accelerator.name == "neuron"
    holder = each.node.instance_id if is_neuron else pod.id
    devices = holders.get(holder, {}) if holder else {}
    if any(device.worked for device in devices.values()):
        return True
    has_gaps = any(device.seen != device.whole for device in devices.values())
    is_whole = _covers_the_cores(each, devices) if is_neuron else _covers_the_gpus(pod, each, devices)
    return False if is_whole and not has_gaps else None


def _covers_the_cores(each: AcceleratorNode, devices: _Devices) -> bool:
    """A core has a series only while a runtime is attached to it."""
    asked = [sum(requested_devices(pod, each).values()) for pod in each.users]
    return all(asked) and sum(_CORE in device.seen for device in devices.values()) >= sum(asked)


def _covers_the_gpus(pod: Pod, each: AcceleratorNode, devices: _Devices) -> bool:
    asked = requested_devices(pod, each)
    if not asked or any(name != each.accelerator.resource and not name.startswith(MIG_PREFIX) for name in asked):
        return False
    is_mig = any(mig_instance for *_, mig_instance in devices) or each.accelerator.resource not in asked
    # Under MIG the GPU's utilisation reads 0, whatever it does.
    telling = {_ENGINE} if is_mig else {_ENGINE, _GPU}
    has_each = len(devices) == sum(asked.values()) and all(telling & device.seen for device in devices.values())
    # With time-slicing or MPS, one of a GPU's pods gets its series, and the others get none.
    return has_each and not is_time_shared(each) and (is_mig or overcount(each) == 1)
