"""Where the policy in force comes from."""

from dataclasses import replace

from webhook.errors import InputError
from webhook.log import log
from webhook.policy.load import parse_settings
from webhook.policy.model import Policy
from webhook.policy.settings import PolicySettings
from webhook.server.reload import WatchedFiles
from webhook.server.state import State


class PolicySource:
    def __init__(self, state: State, path: str | None, own_namespace: str) -> None:
        self._state, self._path = state, path or ""
        self._file = WatchedFiles(path) if path else None
        settings = parse_settings(self._file.contents[0], self._path) if self._file else PolicySettings()
        state.policy = Policy(settings, own_namespace)
        if path:
            text = "0 while the last good policy stands in for a bad file."
            state.metrics.gauge("policy_file_valid", text, lambda: "policy" not in state.problems)

    def refresh(self) -> None:
        state = self._state
        try:
            if not (self._file and self._file.changed()):
                return
            state.policy = replace(state.policy, settings=parse_settings(self._file.contents[0], self._path))
        except InputError as error:
            state.problems["policy"] = f"the last good policy stays in use: {error}"
            state.metrics.policy_reloads.labels("failure").inc()
            log("error", "policy-reload-failed", error=str(error), effect="the last good policy stays in use")
        else:
            state.problems.pop("policy", None)
            state.metrics.policy_reloads.labels("success").inc()
            log("info", "policy-reloaded", pools=len(state.policy.pools))
