"""What DaemonSets take of a new node, before any other pod gets there.

A node template stands for many possible nodes, and a DaemonSet may select only some of them. So the share has two
figures: the least counts the DaemonSets that surely run on every such node, and the most those that may run on one.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from webhook.capacity.answers import FITS, Fit, Why
from webhook.capacity.fit import match_labels
from webhook.capacity.instances import Types
from webhook.capacity.needs import Needs
from webhook.capacity.pools import DaemonShare, NodeTemplate, Source


def with_daemon_share(template: NodeTemplate, daemonsets: Iterable[Needs]) -> NodeTemplate:
    """Return the template with the share that these DaemonSets take of its node."""
    least: Counter[str] = Counter()
    most: Counter[str] = Counter()
    host_ports: set[int] = set()
    for daemonset in daemonsets:
        if daemonset.tolerations.stopped_by(template.taints):
            continue
        matches = [match_labels(term, template) for term in daemonset.terms]
        if _may_select_a_node(matches, template):
            most.update(daemonset.requests)
            host_ports |= daemonset.host_ports
        if _selects_every_node(matches, template):
            least.update(daemonset.requests)
    share = DaemonShare(least=dict(least), most=dict(most), host_ports=frozenset(host_ports))
    return replace(template, daemons=share)


def _may_select_a_node(matches: list[tuple[Types, Fit]], template: NodeTemplate) -> bool:
    for types_left, found in matches:
        rules_out_every_type = template.types and not types_left
        if found.code is not Why.SELECTOR and not rules_out_every_type:
            return True
    return False


def _selects_every_node(matches: list[tuple[Types, Fit]], template: NodeTemplate) -> bool:
    if template.source is Source.POLICY:  # a policy lists only some of a pool's labels
        return False
    return (template.types, FITS) in matches
