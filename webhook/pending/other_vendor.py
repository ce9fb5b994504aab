"""Adds to a cause that the nodes which the pod chooses have another accelerator than it requests.

People take any GPU pool for an NVIDIA one, but a g4dn has NVIDIA's GPUs and a g4ad has AMD's.
"""

from webhook.capacity.fit import Why
from webhook.fixes import advice
from webhook.pending.cause import Cause
from webhook.pending.pending_pod import PendingPod
from webhook.text import listed


def naming_another_vendor(cause: Cause, pending: PendingPod) -> Cause:
    """Return the cause, with the pool whose accelerator is another, if the pod chooses none that has its own."""
    wanted = [accelerator.name for accelerator in pending.pod.demand.accelerators]
    if not wanted or any(candidate.fit.code is not Why.SELECTOR for candidate in pending.candidates):
        return cause
    state = pending.state
    # accelgate's own affinity keeps the pod off such a pool, so only the author's choice counts here.
    authors_needs = pending.needs._replace(selection=pending.pod.authors_selection, requests={})
    if any(candidate.fit.code is not Why.SELECTOR for candidate in pending.candidates_with(authors_needs)):
        return cause

    for candidate in pending.candidates_with(authors_needs, everywhere=True):
        accelerator = state.policy.accelerators.by_name.get(candidate.accelerator(state))
        if accelerator is None or not accelerator.resource or candidate.fit.code is Why.SELECTOR:
            continue
        message = f"{cause.message}. The accelerator of {candidate} is {accelerator.name}, not {listed(wanted)}"
        fix = advice(f"If the pod can use that accelerator, request {accelerator.resource} instead.")
        return cause._replace(message=message, fix=cause.fix + fix)
    return cause
