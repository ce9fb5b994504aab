"""The fields that the server owns, worked out from what every live replica needs."""

from webhook.decision.record import FENCE, RECORD
from webhook.kube import Json
from webhook.registration.cel import any_of
from webhook.registration.conditions import EVERY_POD, MOVES_A_POD, REAPPLIES_A_POD, WRITES_A_TEMPLATE

OURS = "// Written by the accelgate server.\n"
_MOST_CONDITIONS = 64  # that the API server takes

# The API server calls again only a webhook that it has called, and a later one may add a GPU to a pod that we fenced.
_FENCED = f"object.metadata.?annotations[?'{RECORD}'].orValue('').startsWith('{FENCE}=')"
# A DaemonSet's pods are never denied.
_WORKLOADS = {
    "": ["replicationcontrollers"],
    "apps": ["deployments", "replicasets", "statefulsets"],
    "batch": ["cronjobs", "jobs"],
}


def _rule(group: str, resources: list[str], *operations: str) -> Json:
    return {
        "apiGroups": [group],
        "apiVersions": ["v1"],
        "resources": resources,
        "operations": list(operations),
        "scope": "Namespaced",
    }


def _condition(name: str, expression: str) -> Json:
    return {"name": name, "expression": OURS + expression}


def webhook_fields(name: str, needs: list[Json]) -> Json:
    """With no needs, every pod's creation is sent, and nothing else.

    The chart gives only the webhooks for that their rules, so that the others never exist without their condition.
    """
    expressions = dict.fromkeys(each.get("sent", EVERY_POD) for each in needs)
    sent = any_of(expressions) if needs and EVERY_POD not in expressions else ""
    match name.partition("-")[0]:
        case "update" if needs:
            changes = any_of([MOVES_A_POD, REAPPLIES_A_POD]) if ".mutate." in name else MOVES_A_POD
            return _calls([_rule("", ["pods"], "UPDATE")], "placement-changes", changes)
        case "workloads" if needs:
            rules = [_rule(group, resources, "CREATE", "UPDATE") for group, resources in _WORKLOADS.items()]
            return _calls(rules, "template-changes", WRITES_A_TEMPLATE)
        # These webhooks always fail open: somebody's new NodePool must not make every pod depend on us.
        case "plain" if sent and any(each.get("plain") for each in needs):
            return _calls([_rule("", ["pods"], "CREATE")], "every-other-pod", any_of([f"!({sent})", _FENCED]))
        case "update" | "workloads" | "plain":
            return {"rules": [], "matchConditions": []}
    # The first release's chart rendered a condition of this name, so a rollback to it replaces ours.
    return {"matchConditions": [_condition("policy-could-act", sent)] if sent else []}


def _calls(rules: list[Json], name: str, expression: str) -> Json:
    return {"rules": rules, "matchConditions": [_condition(name, expression)]}


def backstop_fields(needs: list[Json]) -> Json:
    """It denies a pod only if every replica would."""
    backstops = [each.get("backstop") for each in needs]
    if not backstops or not all(backstops) or len(backstops) > _MOST_CONDITIONS:
        return {"matchConditions": [], "validations": []}
    denies = dict.fromkeys(each["denies"] for each in backstops if each)
    return {
        "matchConditions": [_condition(f"surely-aimed-{number}", each) for number, each in enumerate(denies)],
        "validations": needs[0]["backstop"]["validations"],
    }
