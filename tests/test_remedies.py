"""What rescue thinks would help a stuck pod. tests/cluster and tests/autoscaler let it act."""

import pytest

from tests.builders import GPU, discovered, judge, need, pod, policy, pool, required, snapshot
from tests.test_fences import GROUPS
from webhook.kube.selectors import HOSTNAME
from webhook.rescue import remedies

TAINT = f"{GPU}:NoSchedule"


def test_nodes_that_the_pod_names_are_places():
    rules, known = discovered(*GROUPS), snapshot(*GROUPS)
    fenced = judge(pod(affinity=required([need(HOSTNAME, "In", "cpu-a", "gpu")])), rules, known).pod
    assert remedies.fits_an_accelerator_place(fenced, "team", rules, known)
    assert remedies.has_a_cpu_place(fenced, "team", rules, known)


@pytest.mark.parametrize("steering", ["open", "declared"])
@pytest.mark.parametrize(("namespace", "is_helped"), [("a", True), ("team", False)])
def test_no_toleration_opens_a_pool_of_another_namespace(steering, namespace, is_helped):
    theirs = pool("a", labels={"team": "a"}, taints=[TAINT], namespaces=["a"])
    rules = discovered(rules=policy(theirs, pool("b", labels={"pool": "b"}, taints=[TAINT]), steering=steering))
    assert bool(remedies.missing_tolerations(pod({GPU: 1}), namespace, rules, snapshot())) == is_helped
