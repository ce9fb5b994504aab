"""The policy in the words of its file, for `GET /policy` and `accelgate pools`."""

from webhook.kube import Json
from webhook.policy.model import Policy
from webhook.policy.pools import Pool


def describe_pool(pool: Pool) -> Json:
    return {
        "name": pool.name,
        "accelerator": pool.accelerator,
        "instanceTypes": list(pool.instance_types),
        "labels": dict(pool.labels),
        "sharedLabels": dict(pool.shared_labels),
        "taints": list(map(str, pool.taints)),
        "reservedTaints": list(map(str, pool.reserved_taints)),
        "resources": dict(pool.resources),
        "namespaces": list(pool.namespaces),
        "efa": "auto" if pool.efa_auto else "off",
        "hugepages2Mi": pool.hugepages or None,
    }


def describe_policy(policy: Policy) -> Json:
    inventory = policy.inventory
    return {
        "steering": policy.steering,
        "discovery": policy.settings.discovery,
        "karpenter": inventory.karpenter,
        "pools": [describe_pool(pool) | {"source": pool.source} for pool in policy.pools],
        "nodePools": [name for name, _ in inventory.nodepools],
        "cpuPools": [pool.name for pool in inventory.cpu_pools],
        "undeclared": [drift.message for drift in inventory.drift],
        "notes": inventory.notes,
    }
