"""Keeps matchConditions in step with the policies that the replicas hold."""

from dataclasses import dataclass

from webhook.cel.sent import EVERY_POD, could_act
from webhook.cel.syntax import any_of
from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import Json
from webhook.log import log
from webhook.policy.model import Policy
from webhook.registration.board import Board
from webhook.registration.objects import changes, read_registrations, write

# The first release's chart rendered a condition of this name, so a rollback to it replaces ours.
_CONDITION = "policy-could-act"
_OURS = "// Written by the accelgate server.\n"


@dataclass(frozen=True)
class KeeperSettings:
    namespace: str
    board: str
    registration: str
    skip_pods: bool  # whether the API server may skip the pods that the policy can't act on


class Keeper:
    def __init__(self, cluster: Cluster, settings: KeeperSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._board = Board(cluster, settings.namespace, settings.board)
        self.ready = False  # whether the pods that this replica needs are sent; it stays true
        self.followed: Policy | None = None  # the last policy that the registrations were brought in step with

    def reconcile(self, policy: Policy) -> None:
        # Read before the board, so that a condition is never replaced by one from an older board.
        registrations = {}
        try:
            registrations = read_registrations(self._cluster, self._settings.registration)
            needs = self._board.post({"sent": policy.derived(could_act) if self._settings.skip_pods else EVERY_POD})
            conditions = _conditions([each.get("sent", EVERY_POD) for each in needs])
            for path, registration in registrations.items():
                self._write(path, registration, conditions)
        except ClusterError as error:
            if error.status == 409:  # another replica got there first
                return
            if error.status in (403, 404, 422):  # waiting won't help, and stale conditions would hide pods
                self.ready = True
                self._withdraw(registrations)
            raise
        self.ready, self.followed = True, policy

    def _write(self, path: str, registration: Json, conditions: list[Json]) -> None:
        patch = [
            operation
            for position, webhook in enumerate(registration.get("webhooks") or ())
            for operation in changes(f"/webhooks/{position}", webhook, {"matchConditions": conditions})
        ]
        if write(self._cluster, path, registration, patch):
            log("info", "match-conditions-written", registration=registration["metadata"]["name"])

    def _withdraw(self, registrations: dict[str, Json]) -> None:
        for path, registration in registrations.items():
            conditions = [it for each in registration.get("webhooks") or () for it in each.get("matchConditions") or ()]
            if any(it["expression"].startswith(_OURS) for it in conditions):
                self._write(path, registration, [])


def _conditions(expressions: list[str]) -> list[Json]:
    """A pod is sent if any replica could act on it."""
    if EVERY_POD in expressions:
        return []
    return [{"name": _CONDITION, "expression": _OURS + any_of(dict.fromkeys(expressions))}]
