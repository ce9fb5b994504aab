"""Reads whether the backstop, accelgate's ValidatingAdmissionPolicy, is in force.

It denies nothing that a live webhook has seen, so no probe can show it. Its state is read from its objects.
"""

from enum import Enum, auto

from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import dig
from webhook.registration.objects import BACKSTOPS, BINDINGS

_OUR_LABEL = "app.kubernetes.io/name=accelgate"


class BackstopState(Enum):
    IN_FORCE = auto()
    WITHOUT_RULES = auto()  # the chart installs it empty, and the replicas write its rules
    NOT_INSTALLED = auto()
    FORBIDDEN = auto()


def backstop_state(cluster: Cluster) -> BackstopState:
    try:
        policies = list(cluster.items(BACKSTOPS, labelSelector=_OUR_LABEL))
        bindings = list(cluster.items(BINDINGS, labelSelector=_OUR_LABEL))
    except ClusterError as error:
        if error.status != 403:
            raise
        return BackstopState.FORBIDDEN

    # A policy does nothing without a binding.
    bound_names = {dig(binding, "spec", "policyName") for binding in bindings}
    bound = [policy for policy in policies if policy["metadata"]["name"] in bound_names]
    if not bound:
        return BackstopState.NOT_INSTALLED
    if not any(dig(policy, "spec", "validations") for policy in bound):
        return BackstopState.WITHOUT_RULES
    return BackstopState.IN_FORCE
