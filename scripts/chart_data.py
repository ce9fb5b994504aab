"""Writes the built-in data that the chart needs for its matchConditions and its own fence.

python scripts/chart_data.py > charts/accelgate/files/builtin.yaml
"""

import re

from webhook.documents.yaml_writer import as_yaml
from webhook.kube.selectors import HOSTNAME
from webhook.policy.accelerators import DEVICE_CLASS_RESOURCE, EFA, Accelerators, builtin_accelerators
from webhook.policy.index import HARDWARE_KEYS
from webhook.policy.model import EXCLUDED_NAMESPACES
from webhook.policy.pools import ALWAYS_SHARED, RESTRICTED_DOMAINS

_KEYS = ("resources", "annotations", "taintKeys", "markerLabels", "otherLabels")


def chart_data() -> str:
    accelerators = {
        name: {key: data.get(key, []) for key in _KEYS}
        | {"instanceTypes": Accelerators({}).by_name[name].instance_types}
        for name, data in builtin_accelerators().items()
    }
    data = {
        "accelerators": accelerators,
        "otherResources": [EFA, DEVICE_CLASS_RESOURCE + "*"],
        "hardwareLabels": [HOSTNAME, *sorted(HARDWARE_KEYS)],
        "sharedLabels": sorted(ALWAYS_SHARED),
        "restrictedLabels": rf"(^|\.)({'|'.join(map(re.escape, RESTRICTED_DOMAINS))})/",
        "excludedNamespaces": list(EXCLUDED_NAMESPACES),
    }
    return "# Written by `make chart-data` from webhook/policy. Don't edit.\n" + as_yaml(data)


if __name__ == "__main__":
    print(chart_data(), end="")
