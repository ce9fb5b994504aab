"""What HAMi and the KAI scheduler write on nodes and pods, as they hand out parts of a GPU.

Under HAMi, a node advertises each GPU several times, and lists the real ones in an annotation. A container requests a
number of GPUs, and how much it wants of each. No node advertises those amounts: only HAMi's scheduler counts them.

Under KAI, a tenant asks for its part in an annotation, and requests nothing. A reservation pod requests each shared
GPU in its tenants' stead. If that pod is deleted, KAI deletes them too.
"""

import math
import re

HAMI_REGISTER = "hami.io/node-nvidia-register"
HAMI_GPUS = "nvidia.com/gpu"
HAMI_MEMORY = "nvidia.com/gpumem"  # in MiB
HAMI_MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
HAMI_CORES_PERCENT = "nvidia.com/gpucores"
HAMI_PARTS = (HAMI_MEMORY, HAMI_MEMORY_PERCENT, HAMI_CORES_PERCENT)

KAI_FRACTION = "gpu-fraction"
KAI_MEMORY = "gpu-memory"  # in MiB
KAI_GPUS = "gpu-fraction-num-devices"  # of how many GPUs the pod wants that part
KAI_GROUP_LABEL = "runai-gpu-group"  # the same on a reservation pod and its tenants
GPU_MEMORY_LABEL = "nvidia.com/gpu.memory"  # of one of the node's GPUs, in MiB

# The register is JSON. Older releases write "ID,count,memory,cores,...:" for each GPU.
_REGISTERED_MEMORY = re.compile(r'"devmem":\s*([0-9]{1,9})|(?:^|:)[\w-]+,[0-9]+,([0-9]{1,9}),')

# What HAMi's scheduler has run out of, by its name for the reason.
_HAMI_SHORTAGES = {
    "CardInsufficientMemory": "memory",
    "CardInsufficientCore": "cores",
    "CardComputeUnitsExhausted": "cores",
    "CardTimeSlicingExhausted": "time slices",
    "ExclusiveDeviceAllocateConflict": "exclusive use",
}


def hami_gpus(register: str) -> tuple[int, ...]:
    """Return the MiB of each GPU in a node's register."""
    return tuple(int(in_json or in_text) for in_json, in_text in _REGISTERED_MEMORY.findall(register))


def hami_shortages(scheduler_message: str) -> list[str]:
    """Return what HAMi's scheduler says that the GPUs have too little of."""
    return sorted({words for reason, words in _HAMI_SHORTAGES.items() if reason in scheduler_message})


def positive_number(text: str | None) -> float | None:
    """Return the number in a label or an annotation, or None if it has no number above 0."""
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 < number < math.inf else None
