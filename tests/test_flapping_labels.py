"""A node label that keeps changing must not keep changing the policy."""

from types import SimpleNamespace

import pytest

from tests.builders import DEFAULT, node
from webhook.capacity.changes import Changes
from webhook.kube.snapshot import Snapshot

GROUP = {"eks.amazonaws.com/nodegroup": "training"}


@pytest.mark.parametrize("peers", [0, 1])
@pytest.mark.parametrize("label_at", [lambda n: {"gpu-load": str(n)}, lambda n: {"gpu-load": "high"} if n % 2 else {}])
def test_it_counts_as_any_value_until_it_has_rested_for_a_minute(monkeypatch, label_at, peers):
    clock, known = SimpleNamespace(monotonic=lambda: 0), Snapshot()
    monkeypatch.setattr("webhook.capacity.changes.time", clock)
    changes, rebuilt_at = Changes(known), []
    if peers:
        known.put("Node", node("peer", "g5.xlarge", GROUP | label_at(99)))

    def labels_of_the_pool():
        [pool] = DEFAULT.inventory_of(known, changes.distinct_nodes()).pools
        return {**pool.shared_labels, **pool.labels}

    for second in range(200):
        clock.monotonic = lambda second=second: second
        known.put("Node", node("n", "g5.xlarge", GROUP | label_at(min(second, 99))))
        rebuilt_at += [second] * changes.take()
        if second == 50:
            assert labels_of_the_pool() == GROUP
    assert rebuilt_at == [0, 1, 2, 3, 160]
    assert labels_of_the_pool() == GROUP | label_at(99)
    known.replace("Node", {})
    assert changes.distinct_nodes() == []
