"""The backstop's second policy: it denies a pod that asks by annotation, if the webhook has not seen it.

Only the webhook turns such an annotation into a request. A pod that got in during an outage would run on a CPU node
without its GPU, or on the wrong model. Once denied, its controller tries again until the webhook is back.
The webhook marks every such pod that it sees, so this policy never denies one while a replica answers.
"""

from webhook.decision.demand import EFA_ANNOTATION, MODEL_ANNOTATION
from webhook.decision.record import RECORD
from webhook.kube import Json
from webhook.policy.model import Policy
from webhook.registration.backstop import ANNOTATIONS, FROM_A_DAEMONSET, FROM_A_KUBELET, MAY_LACK_ROOM_FOR_A_MARK
from webhook.registration.cel import all_of, any_of, some, strings

_MESSAGE = (
    "metadata.annotations: the pod asks for a device by an accelgate.io annotation, and accelgate did not answer, "
    "so the pod would run without that device. Try again, or request the device under resources. "
    "If this goes on, run accelgate verify."
)


def asking_annotations(policy: Policy) -> frozenset[str]:
    """Return the annotations that only the webhook can act on."""
    return frozenset([*policy.accelerators.by_count_annotation, EFA_ANNOTATION, MODEL_ANNOTATION])


def unseen_backstop(policy: Policy) -> Json:
    """Return the condition under which it denies a pod, and its validation, as `backstop` does."""
    is_asking = f"key in {strings(asking_annotations(policy))} && {ANNOTATIONS}[key] != '0'"
    reasons_to_pass = [
        f"'{RECORD}' in {ANNOTATIONS}",
        f"request.namespace in {strings(policy.excluded_namespaces)}",
        FROM_A_DAEMONSET,  # denying its pod would leave a node without it
        FROM_A_KUBELET,
        MAY_LACK_ROOM_FOR_A_MARK,
    ]
    return {
        "denies": all_of([some(ANNOTATIONS, "key", is_asking), f"!({any_of(reasons_to_pass)})"]),
        "validations": [{"expression": "false", "message": _MESSAGE, "reason": "Forbidden"}],
    }
