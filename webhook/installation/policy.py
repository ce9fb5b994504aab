"""Chooses the policy that a command judges by.

A file that the user names comes first, then the installed policy, and then the default. The choice says where the
policy is from, so that each command can decide whether the default will do.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from webhook.cluster.client import Cluster, ClusterError
from webhook.installation.find import REFUSED, Installation, find_installation
from webhook.kube import dig
from webhook.policy.load import load_policy, parse_policy
from webhook.policy.model import Policy


class Origin(Enum):
    FILE = auto()
    INSTALLED = auto()
    # The others are the reasons for taking the default.
    NO_CLUSTER = auto()
    NOT_INSTALLED = auto()
    LOOKUP_REFUSED = auto()  # we may not list the registrations
    UNREADABLE = auto()  # accelgate is installed, but its ConfigMap is missing or forbidden


_DEFAULT_IN_WORDS = {
    Origin.NO_CLUSTER: "the default",
    Origin.NOT_INSTALLED: "the default, as accelgate is not installed",
    Origin.LOOKUP_REFUSED: "the default, as an installed one may not be looked for",
    Origin.UNREADABLE: "the default, as the installed one can't be read",
}


class ChosenPolicy(NamedTuple):
    policy: Policy
    origin: Origin
    source: str  # for reports: the file, the ConfigMap, or why it is the default

    @property
    def may_hide_installed(self) -> bool:
        """Whether the default stands in for an installed policy, whose pools and exemptions it lacks."""
        return self.origin in (Origin.LOOKUP_REFUSED, Origin.UNREADABLE)


class InstalledPolicy(NamedTuple):
    source: str
    namespace: str
    text: bytes


def choose_policy(path: str | None, cluster: Cluster | None, *, with_validating: bool = False) -> ChosenPolicy:
    """Return the policy in this file, or else the one installed in this cluster, or else the default.

    The webhook exempts its own namespace whatever its policy says, and so does a policy from a file.
    `with_validating` also finds an installation whose mutating registration was deleted.
    """
    from_file = None if path is None else ChosenPolicy(load_policy(path), Origin.FILE, path)
    if cluster is None:
        return from_file or _default(Origin.NO_CLUSTER)

    try:
        installation = find_installation(cluster, with_validating=with_validating)
    except ClusterError as error:
        if error.status not in REFUSED:
            raise
        return from_file or _default(Origin.LOOKUP_REFUSED)

    if from_file:
        own_namespace = installation.service.namespace if installation.service else ""
        return from_file._replace(policy=replace(from_file.policy, own_namespace=own_namespace))
    if not installation.webhooks:
        return _default(Origin.NOT_INSTALLED)
    installed = installed_policy(cluster, installation)
    if installed is None:
        return _default(Origin.UNREADABLE)
    policy = parse_policy(installed.text, installed.source)
    return ChosenPolicy(replace(policy, own_namespace=installed.namespace), Origin.INSTALLED, installed.source)


def _default(origin: Origin) -> ChosenPolicy:
    return ChosenPolicy(Policy(), origin, _DEFAULT_IN_WORDS[origin])


def installed_policy(cluster: Cluster, installation: Installation) -> InstalledPolicy | None:
    """Return the text of the installed policy, or None if there is none or we may not read it.

    Its ConfigMap has the name of the Service.
    """
    if installation.service is None:
        return None
    namespace, name = installation.service
    try:
        config_map = cluster.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
    except ClusterError as error:
        if error.status != 403:
            raise
        return None
    text = dig(config_map, "data", "policy.yaml")
    if text is None:
        return None
    return InstalledPolicy(source=f"ConfigMap {namespace}/{name}", namespace=namespace, text=text.encode())
