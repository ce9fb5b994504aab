"""Reads the groups that the installed accelgate remembers."""

from webhook.capacity.remembered import Record, read_record
from webhook.cluster.client import Cluster, ClusterError
from webhook.kube import dig
from webhook.registration.groups import record_name, record_path
from webhook.registration.objects import MUTATING, our_webhooks


def installed_record(cluster: Cluster) -> Record:
    """Empty if there is none, or if we may not read it."""
    try:
        webhooks = (webhook for registration in cluster.items(MUTATING) for webhook in our_webhooks(registration))
        service = next(filter(None, (dig(webhook, "clientConfig", "service") for webhook in webhooks)), None)
        found = service and cluster.get(record_path(service["namespace"], record_name(service["name"])))
    except ClusterError as error:
        if error.status not in (401, 403, 404):
            raise
        found = None
    return read_record(dig(found, "data") or {})
