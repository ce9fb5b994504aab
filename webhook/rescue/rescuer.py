"""Acts on stuck pods, once a second in every replica.

A pod with a device gets the tolerations that it missed. A firmly fenced pod whose service is down is replaced by one
with the soft fence. For any other pod that accelgate changed, the owner is only told.

A replacement takes two steps, and any replica may take either:

1. The record gets an entry that names the controller and the pod. The write carries the record's version, so of two
   replicas only one succeeds.
2. Once all replicas have had time to see that, the named pod is deleted, if its service is still down. The call
   carries its UID and version, so it can't hit a pod that has since been scheduled or replaced.
"""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache

from webhook.capacity.autoscaler_status import NodeGroup
from webhook.cluster.client import Cluster, ClusterError
from webhook.cluster.owners import reference_to
from webhook.kube import Json
from webhook.kube.pods import controller_of, is_of_a_service
from webhook.kube.snapshot import Snapshot
from webhook.log import log
from webhook.policy.model import Policy
from webhook.rescue import remedies
from webhook.rescue.arrivals import Arrivals
from webhook.rescue.notices import Notices, WhyNot
from webhook.rescue.record import MOST_DELETIONS_AN_HOUR, MOST_ENTRIES, Controller, Entry, Record
from webhook.rescue.services import Health, health_of
from webhook.rescue.waiting import StuckClock, WaitingPod
from webhook.rescue.watches import Watches

_CALL_SECONDS = 10
_SEEN_BY_ALL_SECONDS = 3  # from seeing an entry to deleting its pod
_REPLACED_SECONDS = 5  # from a pod's deletion until its replacement has surely been admitted
_LOOK_SECONDS = 30  # between two looks at one workload
_QUICK_LOOK_SECONDS = 5  # the same, just after one of its pods was chosen
_MOST_LOOKS_A_TURN = 20  # each takes a few API calls
_MOST_PATCHES_A_LOOK = 100
_OVERTAKEN = (404, 409)  # the object has gone or changed since we saw it, perhaps by another replica's doing


class Action(Enum):
    REPLACED = "replaced"
    TOLERATED = "tolerated"


class _Schedule:
    """Spreads the API calls that many workloads need over several turns."""

    def __init__(self, first_wait: float = 0) -> None:
        self._first_wait = first_wait
        self._next_at: dict[str, float] = {}

    def due(self, keys: Iterable[str]) -> list[str]:
        """Return the keys that have waited longest, with new ones first. Any key that isn't given is forgotten."""
        now = time.monotonic()
        first_at = now + self._first_wait if self._first_wait else 0
        self._next_at = {key: self._next_at.get(key, first_at) for key in keys}
        due = [key for key, next_at in self._next_at.items() if next_at <= now]
        random.shuffle(due)  # so that two replicas share the new ones between them
        return sorted(due, key=self._next_at.__getitem__)[:_MOST_LOOKS_A_TURN]

    def put_off(self, key: str, seconds: float) -> None:
        self._next_at[key] = time.monotonic() + seconds


class Rescuer:
    def __init__(
        self,
        cluster: Cluster,
        watches: Watches,
        notices: Notices,
        after: float,
        on_action: Callable[[Action], None],
        on_error: Callable[[ClusterError], None],
    ) -> None:
        self._cluster, self._watches, self._notices, self._after = cluster, watches, notices, after
        self._on_action, self._on_error = on_action, on_error
        self._clock = StuckClock(after)
        self._looks = _Schedule()
        self._last_policy: Policy | None = None
        # These count from when this replica saw the change. An entry's own time is older than its write.
        self._deletions = _Schedule(first_wait=_SEEN_BY_ALL_SECONDS)
        self._endings = _Schedule(first_wait=_REPLACED_SECONDS)
        self.stuck_by_fence = Counter[str]()  # of the pods that accelgate changed

    def turn(self, policy: Policy, snapshot: Snapshot, groups: list[NodeGroup], record: Record) -> None:
        now = self._cluster.now().timestamp()
        if policy is not self._last_policy:  # a new pool may be what a stuck pod needs, so all get a look
            self._looks, self._last_policy = _Schedule(), policy

        @cache  # most turns have no pod that has waited long enough to ask
        def arrivals() -> Arrivals:
            return Arrivals(self._watches.launched_claims(), groups, policy, snapshot, now)

        stuck = self._clock.stuck_among(self._watches.waiting_pods(), lambda pod: arrivals().has_one_for(pod), now)
        self.stuck_by_fence = Counter(pod.fence for pod in stuck if pod.is_changed)

        changes: dict[str, Entry | None] = dict.fromkeys(record.removable(now))
        changes |= self._delete_chosen_pods(stuck, record, policy, snapshot, now)
        chosen = self._look_at_workloads(stuck, record, policy, snapshot, now)
        for pod in chosen:
            changes[pod.controller_uid] = _entry_for(pod, record.entries.get(pod.controller_uid), now)
        # In a burst, the calls go first to the services that are still down.
        if not _is_in_a_burst(stuck, record, now):
            changes = self._ended_entries(stuck, record, now) | changes
        if changes:
            self._write(changes, record, chosen, policy)

    @contextlib.contextmanager
    def _going_on_after_a_failure(self) -> Iterator[None]:
        """One workload's failure must not hold up the others. It is tried again at its next look."""
        try:
            yield
        except ClusterError as error:
            if error.status not in _OVERTAKEN:
                self._on_error(error)

    def _write(
        self, changes: dict[str, Entry | None], record: Record, chosen: list[WaitingPod], policy: Policy
    ) -> None:
        # Another replica may have written during this turn. Only the changes to the same keys need give way.
        latest = self._watches.record
        if latest is None or latest.size + len(chosen) > MOST_ENTRIES:
            latest = record
        data = {
            uid: entry.text() if entry else None
            for uid, entry in changes.items()
            if latest.entries.get(uid) == record.entries.get(uid)
        }
        patch = {"metadata": {"resourceVersion": latest.resource_version}, "data": data}
        try:
            self._cluster.call("PATCH", self._watches.record_path, patch, _CALL_SECONDS)
        except ClusterError as error:
            if error.status not in _OVERTAKEN:
                self._on_error(error)
                for pod in chosen:
                    self._notices.stuck(pod, WhyNot.CALL_FAILED, policy)
                return
        for uid in changes:  # if another replica was first, the next look finds out what is left to do
            self._looks.put_off(uid, 1)

    def _delete_chosen_pods(
        self, stuck: list[WaitingPod], record: Record, policy: Policy, snapshot: Snapshot, now: float
    ) -> dict[str, Entry]:
        """Delete the pods that the record names. Return the ended entries of those that need no rescue any more."""
        chosen = {pod.uid: pod for pod in stuck if _is_chosen(pod, record, now)}
        called_off = {}
        for uid in self._deletions.due(chosen):
            pod = chosen[uid]
            entry = record.entries[pod.controller_uid]
            self._deletions.put_off(uid, _pause_for(entry, now))
            if not self._watches.still_waits(pod):  # another replica has deleted it during this turn
                continue
            with self._going_on_after_a_failure():
                if self._why_it_should_wait(pod, policy, snapshot):
                    called_off[pod.controller_uid] = entry.ended()
                else:
                    self._delete(pod, policy)
        return called_off

    def _delete(self, pod: WaitingPod, policy: Policy) -> None:
        preconditions = {"uid": pod.uid, "resourceVersion": pod.version}
        try:
            self._cluster.call("DELETE", pod.path, {"preconditions": preconditions}, _CALL_SECONDS)
        except ClusterError as error:
            if error.status not in _OVERTAKEN:
                self._notices.stuck(pod, WhyNot.CALL_FAILED, policy)
            raise
        self._done(Action.REPLACED, pod)
        self._notices.replaced(pod)

    def _ended_entries(self, stuck: list[WaitingPod], record: Record, now: float) -> dict[str, Entry]:
        """Return the entries whose service is up again, changed so that its next pods get the firm fence."""
        stuck_uids = {pod.uid for pod in stuck}
        replaced = {
            uid: entry for uid, entry in record.entries.items() if entry.softens(now) and entry.pod not in stuck_uids
        }
        ended = {}
        for uid in self._endings.due(replaced):
            entry = replaced[uid]
            self._endings.put_off(uid, _pause_for(entry, now))
            with self._going_on_after_a_failure():
                if health_of(self._cluster, entry.controller.model_dump() | {"uid": uid}) is not Health.DOWN:
                    ended[uid] = entry.ended()
        return ended

    def _look_at_workloads(
        self, stuck: list[WaitingPod], record: Record, policy: Policy, snapshot: Snapshot, now: float
    ) -> list[WaitingPod]:
        """Help or tell the workloads that are due. Return the pods that are to be replaced."""
        by_workload: dict[str, list[WaitingPod]] = {}
        for pod in stuck:
            by_workload.setdefault(pod.controller_uid or pod.uid, []).append(pod)

        chosen: list[WaitingPod] = []
        for uid in self._looks.due(by_workload):
            pods, entry = by_workload[uid], record.entries.get(uid)
            self._looks.put_off(uid, _pause_for(entry, now))
            if entry and _is_replacing(entry, pods, now):
                continue
            with self._going_on_after_a_failure():
                if self._add_tolerations(pods, policy, snapshot):
                    continue
                # A firmly fenced pod comes first, as it is the only kind that a replacement helps.
                pod = min(pods, key=lambda pod: (pod.fence != "firm", pod.name))
                why_not = self._why_it_should_wait(pod, policy, snapshot)
                if not why_not and entry:
                    why_not = self._why_not_again(entry, now)
                if not why_not and not entry and record.size + len(chosen) >= MOST_ENTRIES:
                    why_not = WhyNot.RECORD_IS_FULL
                if not why_not:
                    chosen.append(pod)
                elif pod.is_changed and why_not is not WhyNot.REPLACEMENT_IS_STARTING:
                    self._notices.stuck(pod, why_not, policy)
        return chosen

    def _add_tolerations(self, pods: list[WaitingPod], policy: Policy, snapshot: Snapshot) -> bool:
        """Return whether any pod lacked some."""
        patches: dict[object, list[Json]] = {}
        lacking = []
        for pod in pods:
            if pod.likeness not in patches:
                patches[pod.likeness] = remedies.missing_tolerations(pod.raw, pod.namespace, policy, snapshot)
            if patches[pod.likeness]:
                lacking.append(pod)
        for pod in lacking[:_MOST_PATCHES_A_LOOK]:
            unchanged = {"op": "replace", "path": "/metadata/resourceVersion", "value": pod.version}
            with self._going_on_after_a_failure():
                self._cluster.call("PATCH", pod.path, [unchanged, *patches[pod.likeness]], _CALL_SECONDS)
                self._done(Action.TOLERATED, pod)
                self._notices.tolerated(pod)
        return bool(lacking)

    def _why_it_should_wait(self, pod: WaitingPod, policy: Policy, snapshot: Snapshot) -> WhyNot | None:
        """Return None for a pod that a replacement would help, and whose service needs that."""
        raw = pod.raw
        if pod.fence != "firm":
            return WhyNot.NOT_FIRMLY_FENCED
        if not is_of_a_service(raw["metadata"]):
            return WhyNot.NO_SERVICE
        if not remedies.fits_an_accelerator_place(raw, pod.namespace, policy, snapshot):
            return WhyNot.NO_ACCELERATOR_PLACE

        controller = reference_to(controller_of(raw["metadata"]), pod.namespace)
        health = health_of(self._cluster, controller)
        if health is Health.NO_SERVICE:
            return WhyNot.NO_SERVICE
        # With no CPU place it would wait for ever, however many of its siblings are Ready.
        if health is Health.UP and remedies.has_a_cpu_place(raw, pod.namespace, policy, snapshot):
            return WhyNot.SERVICE_IS_UP
        return None

    def _why_not_again(self, entry: Entry, now: float) -> WhyNot | None:
        """Return why a controller that has lost a pod within the hour must not lose another now."""
        if len(entry.recent_deletions(now)) >= MOST_DELETIONS_AN_HOUR:
            return WhyNot.TOO_OFTEN
        # One pod brings a Deployment back, and each further one may launch another accelerator node.
        needs_one_pod = entry.controller.kind != "StatefulSet"
        may_still_start = now - entry.last_deletion < max(self._after, _LOOK_SECONDS)
        if needs_one_pod and entry.softens(now) and may_still_start:
            return WhyNot.REPLACEMENT_IS_STARTING
        return None

    def _done(self, action: Action, pod: WaitingPod) -> None:
        self._on_action(action)
        log("info", "rescued", action=action.value, namespace=pod.namespace, pod=pod.name)


def _is_chosen(pod: WaitingPod, record: Record, now: float) -> bool:
    entry = record.entries.get(pod.controller_uid)
    return entry is not None and entry.pod == pod.uid and entry.softens(now)


def _is_fresh(entry: Entry, now: float) -> bool:
    return now - entry.last_deletion < _LOOK_SECONDS


def _is_in_a_burst(stuck: list[WaitingPod], record: Record, now: float) -> bool:
    """Whether more pods have just been chosen than one turn deletes."""
    entries = [record.entries[pod.controller_uid] for pod in stuck if _is_chosen(pod, record, now)]
    return sum(_is_fresh(entry, now) for entry in entries) > _MOST_LOOKS_A_TURN


def _pause_for(entry: Entry | None, now: float) -> float:
    """Return the seconds until a workload's next look. A service may stay down for an hour, and each look costs."""
    return _QUICK_LOOK_SECONDS if entry and _is_fresh(entry, now) else _LOOK_SECONDS


def _is_replacing(entry: Entry, stuck: list[WaitingPod], now: float) -> bool:
    """Whether the last replacement is still under way. A controller loses only one pod at a time."""
    is_chosen_pod_left = any(pod.uid == entry.pod for pod in stuck)
    is_recent = now - entry.last_deletion < _SEEN_BY_ALL_SECONDS + _REPLACED_SECONDS
    return entry.softens(now) and (is_chosen_pod_left or is_recent)


def _entry_for(pod: WaitingPod, earlier: Entry | None, now: float) -> Entry:
    owner = controller_of(pod.raw["metadata"]) or {}
    return Entry(
        controller=Controller(kind=owner["kind"], namespace=pod.namespace, name=owner["name"]),
        is_soft=True,
        pod=pod.uid,
        deletions=[*(earlier.recent_deletions(now) if earlier else ()), int(now)],
    )
