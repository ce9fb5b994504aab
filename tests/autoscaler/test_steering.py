"""Declared pools leave the choice among the open ones to Karpenter's weights."""

from tests.autoscaler.builders import cpu_pool, deployment, gpu_pool
from tests.builders import GPU, pool

JOB = deployment("job", {GPU: 1})
DEAR = pool("dear", labels={"fabric": "efa"})
CHEAP = pool("cheap", labels={"size": "small"})


def test_declaring_the_dear_pool_leaves_the_cheap_one_open(cluster):
    cluster.add_pools(cpu_pool(), gpu_pool("g5", weight=50), gpu_pool("p5", weight=1, labels=DEAR["labels"]))
    cluster.use_policy({"pools": [DEAR]})
    assert cluster.run(cluster.guarded, JOB)["job"].types == ["g5.xlarge"]


def test_the_heaviest_declared_pool_is_used_whatever_their_label_keys(cluster):
    cluster.add_pools(
        cpu_pool(),
        gpu_pool("g4dn", weight=90),
        gpu_pool("g5", weight=50, labels=CHEAP["labels"], limits={GPU: 1}),
        gpu_pool("p5", weight=1, labels=DEAR["labels"]),
    )
    cluster.use_policy({"steering": "declared", "pools": [DEAR, CHEAP]})
    assert cluster.run(cluster.guarded, JOB)["job"].types == ["g5.xlarge"]
    # With g5 at its limit, the other declared pool is next, and not the heavier one that isn't declared.
    assert cluster.run(cluster.guarded, deployment("next", {GPU: 1}))["next"].types == ["p5.48xlarge"]
