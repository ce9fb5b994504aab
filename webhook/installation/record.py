"""Reads the node groups that the installed accelgate remembers, so that commands know of groups at zero nodes."""

from webhook.capacity.remembered import Record, read_record
from webhook.cluster.client import Cluster, ClusterError
from webhook.installation.find import REFUSED, find_installation
from webhook.kube import dig
from webhook.registration.groups import record_name, record_path


def installed_record(cluster: Cluster) -> Record:
    """Return the record of groups. It is empty if there is none, or if we may not read it."""
    config_map = None
    try:
        if service := find_installation(cluster).service:
            config_map = cluster.get(record_path(service.namespace, record_name(service.name)))
    except ClusterError as error:
        if error.status not in REFUSED:
            raise
    return read_record(dig(config_map, "data") or {})
