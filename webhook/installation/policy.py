"""Chooses the policy that a command judges by."""

from dataclasses import replace

from webhook.cluster.client import Cluster, ClusterError
from webhook.policy.load import load_policy, parse_policy
from webhook.policy.model import Policy
from webhook.registration.objects import MUTATING, installed_policy, our_webhooks


def choose_policy(path: str | None, cluster: Cluster | None) -> tuple[Policy, str]:
    """The policy, and where it is from."""
    if path is not None:
        return load_policy(path), path
    if cluster is None:
        return Policy(), "the default"
    try:
        webhooks = [each for registration in cluster.items(MUTATING) for each in our_webhooks(registration)]
    except ClusterError as error:
        if error.status not in (401, 403, 404):
            raise
        return Policy(), "the default, as an installed one may not be looked for"
    if not (installed := installed_policy(cluster, webhooks)):
        why = "the installed one can't be read" if webhooks else "accelgate is not installed"
        return Policy(), f"the default, as {why}"
    return replace(parse_policy(installed.text, installed.source), own_namespace=installed.namespace), installed.source
