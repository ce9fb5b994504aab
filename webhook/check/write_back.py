"""Copies a decision's changes into the object that the pod came from, without the API server's defaults."""

from webhook.check.report import Result
from webhook.check.submit import clone
from webhook.check.template import Template, pick
from webhook.decision.record import RECORD, TAKEN_OUT
from webhook.documents.values import mapping
from webhook.kube import Json, dig
from webhook.kube.pods import SIDES, containers


def write_back(result: Result) -> None:
    if result.template.is_read_only or not (result.patch and result.submitted and result.pod):
        return
    template, before, after = result.template, result.submitted["spec"], clone(result.pod["spec"])
    home = template.spec_home
    if after.get("nodeSelector") != before.get("nodeSelector"):
        if home is not template.spec:  # the selector may be inherited, and a fence beside it would strand the pod
            return
        home.pop("nodeSelector", None)
        home.update(pick(after, "nodeSelector"))
    if after.get("affinity") != before.get("affinity"):
        home["affinity"] = after["affinity"]
    if added := (after.get("tolerations") or [])[len(before.get("tolerations") or ()) :]:
        home["tolerations"] = [*clone(template.spec.get("tolerations") or []), *added]
    for old, new, written in zip(containers(before), containers(after), containers(template.spec), strict=True):
        container = template.container_homes.get(str(old.raw.get("name")), mapping(written.raw))
        for side in SIDES:
            if amounts := {name: amount for name, amount in new.amounts(side).items() if name not in old.amounts(side)}:
                _child(_child(container, "resources"), side).update(amounts)
    if records := pick(mapping(dig(result.pod, "metadata", "annotations")), RECORD, TAKEN_OUT):
        _annotations(template).update(records)


def _annotations(template: Template) -> Json:
    home = template.metadata_home
    return _child(home if template.annotations_inline else _child(home, "metadata"), "annotations")


def _child(parent: Json, key: str) -> Json:
    parent[key] = mapping(parent.get(key))
    return mapping(parent[key])
