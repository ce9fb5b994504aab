"""Words what accelgate added to a pod, for `accelgate explain`.

It reads the record that admission leaves on the pod, so it tells what was done, and not what would be done today.
"""

from collections.abc import Iterator

from webhook.decision.record import AFFINITY, FENCE, KEPT, MODEL, POOLS, RESCUED, SOFT_FENCE
from webhook.decision.wording import packing_in_words, taken_out_in_words
from webhook.kube.selectors import ARCH
from webhook.state.cluster_state import ClusterState
from webhook.state.pod import Pod
from webhook.text import brief


def additions_in_words(pod: Pod, state: ClusterState) -> list[str]:
    """Return a sentence for each change that admission made to the pod."""
    record = {name: brief(detail, 200) for name, detail in pod.record.items()}
    return [*_towards_accelerators(pod, record), *_away_from_accelerators(pod, record, state)]


def _towards_accelerators(pod: Pod, record: dict[str, str]) -> Iterator[str]:
    because = _because_of_its_request(pod)
    if "limits" in record:
        yield f"A limit of {record['limits']}, because the scheduler counts a device only by that."
    if "tolerations" in record:
        yield f"A toleration for the taint {record['tolerations']}{because}."
    if MODEL in record:
        yield f"Node affinity for the instance types with the model {record[MODEL]}, as accelgate.io/model asks."
    if POOLS in record and AFFINITY in record:
        yield f"Node affinity that keeps it to the pool {record[POOLS]}{because}."
    elif AFFINITY in record:
        yield "Node affinity that keeps it off the pools that lack its device, or are reserved for others."
    if "prefers" in record:
        yield f"A preference for its accelerator's nodes, by the label {record['prefers']}."
    for change in packing_in_words(pod.raw):
        yield f"Packing, so that other nodes can empty: it {change}."


def _because_of_its_request(pod: Pod) -> str:
    """Return the end of a sentence that says how the pod asks for its device, or nothing if it doesn't."""
    for reason in pod.demand.reasons:
        if not reason.fix:  # a reason with a fix is a complaint about the request
            return f", because it {reason.cause}"
    return ""


def _away_from_accelerators(pod: Pod, record: dict[str, str], state: ClusterState) -> Iterator[str]:
    if FENCE in record:
        yield "The firm fence: node affinity that keeps it off accelerator nodes, because it requests no device."
    if SOFT_FENCE in record:
        yield f"The soft fence: it prefers CPU nodes, and may run on an accelerator node. {_why_soft(pod, state)}"
    if KEPT in record:
        if record[KEPT].startswith(ARCH):  # the record has the requirement, which starts with its label
            yield "Node affinity for the architecture of the nodes that it was aimed at, as its images may need that."
        else:
            yield "Node affinity that every node meets, because a term that is left empty would match none."
    for change in taken_out_in_words(pod.raw):
        yield f"Redirected to CPU nodes, so it {change}."


def _why_soft(pod: Pod, state: ClusterState) -> str:
    """Return why the pod's fence is soft. The record doesn't name the doubt, so this gives a new pod's."""
    if RESCUED in pod.record:
        return "It was rescued: its service was down while a firmly fenced pod waited for a node."
    why = "Its place on CPU nodes was in doubt when it was created"
    if state.unread_volume_kinds(pod) or not state.sees_all_capacity:
        return f"{why}."
    if pod.replacement.is_softly_fenced:
        return f"{why}, and still is: {pod.replacement.doubt}."
    if pod.replacement.is_firmly_fenced:
        return f"{why}. A new pod would get the firm fence."
    return f"{why}."
