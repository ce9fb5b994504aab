"""A soft fence leaks onto a running GPU node whenever the CPU nodes are full, so it must stay the exception."""

from tests.builders import MANIFESTS, discovered, families, need, needs_manifests, nodepool, snapshot
from webhook.check.report import Assumptions, judge_all
from webhook.decision.result import Code
from webhook.documents.objects import read_objects

NODEPOOLS = [
    nodepool("cpu", need("karpenter.k8s.aws/instance-category", "In", "c", "m", "r")),
    nodepool("gpu", families("g5")),
]


@needs_manifests
def test_under_a_tenth_of_the_public_manifests_fences_are_soft():
    rules, fenced = discovered(*NODEPOOLS), []
    for path in sorted(MANIFESTS.glob("*/*.y*ml")):
        results = judge_all(read_objects([str(path)]), Assumptions(rules, snapshot(*NODEPOOLS)))
        fenced += [result for result in results if result.verdict.is_fenced]

    soft = [(result, reason) for result in fenced for reason in result.reasons if reason.code is Code.SOFT]
    print(f"{len(soft)} of {len(fenced)} fences are soft")
    for result, reason in soft:
        print(f"{result.object.source}: {reason.cause}")
    assert len(soft) < len(fenced) / 10
