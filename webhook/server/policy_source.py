"""Builds the policy in force from its file and from the cluster, and again when either changes."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime

from webhook.capacity.changes import Changes
from webhook.capacity.pools import Inventory
from webhook.capacity.remembered import Memory, Seen
from webhook.documents.reader import WatchedFiles, read_bytes
from webhook.errors import InputError
from webhook.log import log
from webhook.policy.load import parse_settings
from webhook.policy.model import Policy
from webhook.policy.settings import PolicySettings
from webhook.review import BAD_POLICY_FILE
from webhook.server.state import State


class PolicySource:
    def __init__(
        self,
        state: State,
        path: str | None,
        own_namespace: str,
        now: Callable[[], datetime],
        fallback: str | None = None,
    ) -> None:
        self._now = now
        self._state, self._path = state, path or ""
        self._file = WatchedFiles(path) if path else None
        self._changes, self._karpenter_served = Changes(state.snapshot), False
        self.memory, self._remembered = Memory(), list[Seen]()
        self._stale = True  # until a rebuild succeeds
        settings = self._first_settings(self._file.contents[0], fallback) if self._file else PolicySettings()
        state.policy = self._declared = Policy(settings, own_namespace)
        if path:
            text = "0 while the last good policy stands in for a bad file."
            state.metrics.gauge("policy_file_valid", text, lambda: "policy" not in state.problems)
        text = "Under steering: declared, the accelerator pools that the policy lacks, or lacks a taint of."
        state.metrics.gauge("undeclared_pools", text, lambda: len(state.policy.inventory.drift))

    def _first_settings(self, text: bytes, fallback: str | None) -> PolicySettings:
        """With no good fallback either, the server doesn't start, which stops the rollout of a bad policy."""
        try:
            return parse_settings(text, self._path)
        except InputError as error:
            if not fallback or (last_good := read_bytes(fallback)).strip() in (b"", text.strip()):
                raise
            settings = parse_settings(last_good, fallback)
            self._report_bad_file(error)
            return settings

    def refresh(self) -> None:
        state, reloaded = self._state, self._reload()
        was_served, self._karpenter_served = self._karpenter_served, "NodePool" in state.snapshot.served
        self._changes.follow(self._declared.declared)
        self._stale |= self._changes.take() or reloaded or was_served != self._karpenter_served
        nodes, now = self._changes.distinct_nodes(), self._now().timestamp()
        if self._stale:
            self.memory.note(nodes, state.snapshot.all("NodePool"), now)
        was_remembered, self._remembered = self._remembered, self.memory.remembered(now)
        self._stale |= was_remembered != self._remembered
        if not self._stale:
            return
        before, inventory = state.policy.inventory, self._declared.inventory_of(state.snapshot, nodes, self._remembered)
        if self._declared.settings is not state.policy.settings or inventory != before:
            state.policy = replace(self._declared, inventory=inventory)
            self._report(before, inventory)
        self._stale = False
        if reloaded:
            state.metrics.policy_reloads.labels("success").inc()
            log("info", "policy-reloaded", pools=len(self._declared.pools))

    def _reload(self) -> bool:
        state = self._state
        try:
            if not (self._file and self._file.changed()):
                return False
            self._declared = replace(self._declared, settings=parse_settings(self._file.contents[0], self._path))
        except InputError as error:
            self._report_bad_file(error)
            return False
        state.problems.pop("policy", None)
        return True

    def _report_bad_file(self, error: InputError) -> None:
        # Anyone can ask for the problems, and the error may quote a namespace from the file.
        self._state.problems["policy"] = f"{BAD_POLICY_FILE}its file is bad; the log says why"
        self._state.metrics.policy_reloads.labels("failure").inc()
        log("error", "policy-reload-failed", error=str(error), effect="the last good policy stays in use")

    def _report(self, before: Inventory, after: Inventory) -> None:
        """Each thing is said once, when it starts to hold."""
        if after._replace(last_seen=()) != before._replace(last_seen=()):
            log(
                "info",
                "pools-changed",
                discovered=len(after.pools),
                cpu=len(self._state.policy.cpu_templates),
                karpenter=after.has_karpenter,
            )
        for note in after.notes:
            if note not in before.notes:
                log("warning", "discovery-note", message=note)
        fix = "declare it, or set steering: open"
        for drift in after.drift:
            if drift not in before.drift:
                log("warning", "undeclared-pool", pool=drift.pool, message=drift.message, fix=fix)
        self._state.problems["drift"] = "\n".join(f"{drift.message}; {fix}" for drift in after.drift)
