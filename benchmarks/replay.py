"""Replays jobs beside the real Karpenter and scheduler, on a clock that runs fast. It plays the kubelets too.

A lane is one arm with one list of jobs. Lanes that share a cluster have NodePools of their own, so no pod or node of
one is ever open to another.
"""

import asyncio
import contextlib
import itertools
import math
import random
import ssl
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx
import orjson

from benchmarks.jobs import HOUR, Job
from devcluster.instance_types import ON_DEMAND, ZONES, catalogue
from devcluster.karpenter import NODE_CLASS, NODE_POOLS, running_karpenter
from devcluster.kubelet import is_true
from devcluster.objects import create_namespace
from devcluster.plane import Plane, control_plane
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, installed
from webhook.capacity.instances import instance_table
from webhook.decision.packing import PACK_ANNOTATION
from webhook.kube import Json, dig
from webhook.kube.selectors import INSTANCE_TYPE

GPU = "nvidia.com/gpu"
MOST_ALLOCATED = "most-allocated"

_LANE = "example.com/lane"
_CPU_TYPES = ("m5.large", "m5.xlarge", "m5.4xlarge")
_PATIENCE = 300  # real seconds for a job to start, or for the last node to go
_STRATEGY = {
    "type": "MostAllocated",
    "resources": [{"name": "cpu", "weight": 1}, {"name": "memory", "weight": 1}, {"name": GPU, "weight": 10}],
}
PROFILES: list[Json] = [
    {"schedulerName": "default-scheduler"},
    {
        "schedulerName": MOST_ALLOCATED,
        "pluginConfig": [{"name": "NodeResourcesFit", "args": {"scoringStrategy": _STRATEGY}}],
    },
]


class Arm(NamedTuple):
    title: str
    namespace: str
    guarded: bool = False
    packs: bool = False
    scheduler: str = "default-scheduler"


ARMS = (
    Arm("no webhook", "plain"),
    Arm("accelgate as installed", "guarded", guarded=True),
    Arm("accelgate with packing", "packed", guarded=True, packs=True),
    Arm("`MostAllocated`", MOST_ALLOCATED, scheduler=MOST_ALLOCATED),
)


class Settings(NamedTuple):
    speed: float  # the jobs' seconds in a real one
    consolidates: bool  # Karpenter's default policy, in place of WhenEmpty
    # Karpenter's own timers don't run fast, so it keeps an empty node for about 30 real seconds.
    remove_after: float | None  # the jobs' seconds after which the replay asks it to remove one


@dataclass
class Lane:
    """What it replays, and what came of that. Times are the jobs' seconds, not real ones."""

    name: str
    arm: Arm
    jobs: Sequence[Job]
    dollars: float = 0
    waits: list[float] = field(default_factory=list)  # of each job that started
    evictions: int = 0
    empty_for: list[float] = field(default_factory=list)  # of each node, before Karpenter let it go
    lags: list[float] = field(default_factory=list)  # how late each pod was created and deleted


def _node_pools(lane: Lane, types: Sequence[str], consolidates: bool) -> list[Json]:
    def pool(kind: str, names: Sequence[str], taints: list[Json], weight: int) -> Json:
        needs = [{"key": INSTANCE_TYPE, "operator": "In", "values": list(names)}, ON_DEMAND]
        node = {"nodeClassRef": NODE_CLASS, "requirements": needs, "taints": taints}
        spec: Json = {"template": {"metadata": {"labels": {_LANE: lane.name}}, "spec": node}, "weight": weight}
        # The default budget lets one node go at a time, which on our clock would be one an hour.
        policy = "WhenEmptyOrUnderutilized" if consolidates else "WhenEmpty"
        spec["disruption"] = {"consolidationPolicy": policy, "consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}
        metadata = {"name": f"{lane.name}-{kind}"}
        return {"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": metadata, "spec": spec}

    gpu = pool("gpu", types, [{"key": GPU, "effect": "NoSchedule"}], 1)
    return [gpu] if all(job.gpus for job in lane.jobs) else [gpu, pool("cpu", _CPU_TYPES, [], 10)]


def pod_for(lane: Lane, job: Job, name: str) -> Json:
    requests = {"cpu": f"{job.cpus * 1000:.0f}m", "memory": f"{job.mib:.0f}Mi"}
    resources = {"requests": requests, "limits": {GPU: job.gpus} if job.gpus else {}}
    spec = {
        "containers": [{"name": "main", "image": "job", "resources": resources}],
        "nodeSelector": {_LANE: lane.name},
        "tolerations": [] if job.gpus else [{"operator": "Exists"}],
        "schedulerName": lane.arm.scheduler,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }
    # One install serves both of accelgate's arms. A pod that opts out gets what it would with packing off.
    annotations = {PACK_ANNOTATION: "false"} if lane.arm.guarded and not lane.arm.packs else {}
    return {"metadata": {"name": name, "annotations": annotations}, "spec": spec}


def start_cluster(stack: contextlib.ExitStack, lanes: list[Lane], types: Sequence[str], consolidates: bool) -> Plane:
    plane = stack.enter_context(control_plane())
    plane.start_scheduler(PROFILES)
    # Short batches, because the clock runs fast.
    flags = "--batch-idle-duration=100ms", "--batch-max-duration=500ms", "--disable-cluster-state-observability"
    stack.enter_context(running_karpenter(plane, catalogue([*types, *_CPU_TYPES], ZONES[:1]), flags))
    pools = [plane.call("POST", NODE_POOLS, it) for lane in lanes for it in _node_pools(lane, types, consolidates)]
    wait_for(lambda: all(is_true(it, "Ready") for it in plane.call("GET", NODE_POOLS)["items"]), "the NodePools")
    arms = {lane.arm for lane in lanes}
    for arm in arms:
        create_namespace(plane, arm.namespace, "enforce" if arm.guarded else None)
    if guarded := [arm.namespace for arm in arms if arm.guarded]:
        release = stack.enter_context(installed(plane, FAIL_CLOSED | {"policy": {"packing": True}}))
        replica = release.replicas[0]
        wait_for(lambda: len(replica.http.get("/policy").json()["nodePools"]) == len(pools), "discovery")
        release.wait_until_in_force()
        for namespace in guarded:
            release.wait_until_called(namespace)
    return plane


class _Pod:
    def __init__(self) -> None:
        self.created_at = self.bound_at = 0.0
        self.bound, self.gone = asyncio.Event(), asyncio.Event()


@dataclass
class _Node:
    lane: Lane
    hourly: float
    launched_at: float
    used_at: float
    pods: int = 0


class Replay:
    """Bills each node from when it appears until Karpenter starts to remove it."""

    def __init__(self, plane: Plane, lanes: list[Lane], settings: Settings) -> None:
        self._lanes = {lane.name: lane for lane in lanes}
        self._speed, self._remove_after = settings.speed, settings.remove_after
        self._pods: dict[str, _Pod] = {}
        self._nodes: dict[str, _Node] = {}
        self._numbers, self._began = itertools.count(), time.monotonic()
        self._tasks, self._turns = asyncio.TaskGroup(), asyncio.Semaphore(8)
        trust = ssl.create_default_context(cafile=plane.folder / "ca.crt")
        self._http = httpx.AsyncClient(
            base_url=plane.url, verify=trust, headers=plane.http.headers, timeout=None, trust_env=False
        )

    def _now(self) -> float:
        return (time.monotonic() - self._began) * self._speed

    async def run(self) -> None:
        async with self._http, self._tasks:
            watches = [self._start(self._watch(*it)) for it in (("pods", self._on_pod), ("nodes", self._on_node))]
            self._began = time.monotonic() + 1
            work = [(lane, job) for lane in self._lanes.values() for job in lane.jobs]
            await asyncio.wait([self._start(self._run_job(*each)) for each in work])
            async with asyncio.timeout(_PATIENCE):
                while self._nodes:
                    await asyncio.sleep(0.5)
            for watch in watches:
                watch.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(work)

    async def _run_job(self, lane: Lane, job: Job) -> None:
        """An evicted job comes back at once and has lost no work, which is the best case for consolidation."""
        jitter = random.uniform(0, 0.02)  # so that no arm is always served first
        await asyncio.sleep((job.arrives - self._now()) / self._speed + jitter)
        left, due, pods = job.seconds, job.arrives, f"/api/v1/namespaces/{lane.arm.namespace}/pods"
        for attempt in itertools.count():
            name = f"job-{next(self._numbers)}"
            pod = self._pods[name] = _Pod()
            await self._send("POST", pods, pod_for(lane, job, name))
            lane.lags.append(self._now() - due)
            if not await _happens(pod.bound, _PATIENCE):
                break
            if not attempt:
                lane.waits.append(pod.bound_at - pod.created_at)
            await self._send("PATCH", f"{pods}/{name}/status", {"status": {"phase": "Running"}})
            due = pod.bound_at + left
            if not await _happens(pod.gone, (due - self._now()) / self._speed):
                break
            lane.evictions += 1
            left, due = due - self._now(), self._now()
        await self._send("DELETE", f"{pods}/{name}")
        lane.lags.append(self._now() - due)

    def _on_pod(self, event: str, raw: Json) -> None:
        pod, name = self._pods[raw["metadata"]["name"]], raw["spec"].get("nodeName", "")
        node = self._nodes.get(name)
        if event == "ADDED":
            pod.created_at = self._now()
        if name and not pod.bound.is_set():
            pod.bound_at = self._now()
            pod.bound.set()
            if node:
                node.pods += 1
        if event == "DELETED":
            pod.gone.set()
            if node:
                node.used_at, node.pods = self._now(), node.pods - 1
                if self._remove_after is not None and not node.pods:
                    self._start(self._remove_if_unused(name, node, self._remove_after))

    async def _remove_if_unused(self, name: str, node: _Node, seconds: float) -> None:
        empty_since = node.used_at
        await asyncio.sleep(seconds / self._speed)
        if not node.pods and node.used_at == empty_since:
            await self._send("DELETE", f"/api/v1/nodes/{name}")

    def _on_node(self, event: str, raw: Json) -> None:
        name, labels, now = raw["metadata"]["name"], raw["metadata"]["labels"], self._now()
        if event == "ADDED":
            hourly = instance_table()[labels[INSTANCE_TYPE]].usd_per_hour or math.nan
            self._nodes[name] = _Node(self._lanes[labels[_LANE]], hourly, now, now)
            status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": raw["status"]["allocatable"]}
            self._start(self._send("PATCH", f"/api/v1/nodes/{name}/status", {"status": status}))
        elif (event == "DELETED" or dig(raw, "metadata", "deletionTimestamp")) and name in self._nodes:
            node = self._nodes.pop(name)
            node.lane.dollars += node.hourly * (now - node.launched_at) / HOUR
            node.lane.empty_for.append(now - node.used_at)

    async def _watch(self, plural: str, handle: Callable[[str, Json], None]) -> None:
        version = "0"
        while True:  # the API server ends a watch after half an hour or more
            query = {"watch": "true", "resourceVersion": version}
            async with self._http.stream("GET", f"/api/v1/{plural}", params=query) as response:
                async for line in response.raise_for_status().aiter_lines():
                    event = orjson.loads(line)
                    if event["type"] == "ERROR":
                        raise RuntimeError(f"the watch of {plural}: {line}")
                    version = event["object"]["metadata"]["resourceVersion"]
                    handle(event["type"], event["object"])

    async def _send(self, method: str, path: str, body: Json | None = None) -> None:
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if method == "PATCH" else {}
        async with self._turns:
            response = await self._http.request(method, path, json=body, headers=headers)
        if response.is_error and (method == "POST" or response.status_code != 404):
            raise RuntimeError(f"{method} {path}: {response.text}")


async def _happens(event: asyncio.Event, within: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), within)
    return event.is_set()


def replay(lanes: list[Lane], types: Sequence[str], settings: Settings) -> None:
    """Fills in the lanes. Karpenter consolidates one thing at a time, so for that no lanes share a cluster."""
    groups = [[lane] for lane in lanes] if settings.consolidates else [lanes]

    async def side_by_side(planes: list[Plane]) -> None:
        await asyncio.gather(*(Replay(*each, settings).run() for each in zip(planes, groups, strict=True)))

    with contextlib.ExitStack() as stack:
        asyncio.run(side_by_side([start_cluster(stack, group, types, settings.consolidates) for group in groups]))
