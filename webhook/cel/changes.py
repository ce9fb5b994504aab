"""Which pod updates and which workloads the API server sends. These don't depend on the policy."""

from webhook.cel.syntax import all_of, any_of, some
from webhook.decision.record import RECORD


def _changed(path: str) -> str:
    return f"object.{path} != oldObject.{path}"


# So removing a finalizer, relabelling or changing an image never waits for the webhook.
MOVES_A_POD = all_of(
    [
        "!has(oldObject.spec.nodeName)",
        any_of(_changed(f"spec.?{key}") for key in ("nodeSelector", "affinity", "tolerations")),
    ]
)
_IS_KEPT = some(
    "object.spec.tolerations",
    "t",
    " && ".join(f"t.?{key} == old.?{key}" for key in ("key", "operator", "value", "effect")),
)
REAPPLIES_A_POD = all_of(
    [
        f"has(oldObject.metadata.annotations) && '{RECORD}' in oldObject.metadata.annotations",
        any_of([_changed("spec.?affinity"), some("oldObject.spec.tolerations", "old", f"!({_IS_KEPT})")]),
    ]
)
# Nobody reads the warnings that a controller gets.
WRITES_A_TEMPLATE = all_of(
    [
        "!request.userInfo.username.startsWith('system:serviceaccount:kube-system:')",
        "request.userInfo.username != 'system:kube-controller-manager'",
        f"!({some('object.metadata.ownerReferences', 'owner', 'has(owner.controller) && owner.controller')})",
        any_of(["oldObject == null", _changed("spec.?template"), _changed("spec.?jobTemplate.?spec.?template")]),
    ]
)
