"""The one rule that both autoscalers share: the API server refuses to evict a pod whose budget is spent."""

from collections.abc import Iterator

from webhook.fixes import loosen
from webhook.scaledown.status import Blocker
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod


def spent_budgets(pod: Pod, state: ClusterState) -> Iterator[Blocker]:
    for budget in state.budgets_of(pod):
        if budget.allowed < 1:
            rule = f"the PodDisruptionBudget {budget.name} allows no disruption"
            yield Blocker(pod, rule, loosen(budget, pod.namespace))
