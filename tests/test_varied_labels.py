"""A label that differs on each node costs no rebuild, and changes no pool."""

import random

import pytest

from tests.builders import DEFAULT, GPU, families, node, nodepool, policy, pool
from webhook.capacity.changes import Changes
from webhook.kube.snapshot import Snapshot

GROUP = "eks.amazonaws.com/nodegroup"


def followed(rules, *nodepools):
    known = Snapshot()
    changes = Changes(known)
    for raw in nodepools:
        known.put("NodePool", raw)
    changes.follow(rules.declared)
    return known, changes


def test_a_replaced_node_is_no_change():
    def worker(number):
        return node(f"n{number}", "m5.large", {GROUP: "web", "serial": str(number)})

    known, changes = followed(DEFAULT)
    for number in range(30):
        known.put("Node", worker(number))
    changes.take()
    known.put("Node", worker(30))
    known.drop("Node", worker(0))
    assert (changes.take(), len(changes.distinct_nodes())) == (False, 1)


@pytest.mark.parametrize("declares_a_rack", [False, True])
def test_the_pools_are_those_that_all_the_nodes_give(declares_a_rack):
    rules = policy(pool(labels={"rack": "r3"}, taints=[f"{GPU}:NoSchedule"])) if declares_a_rack else DEFAULT
    of_a_team = nodepool("team", families("g5"))
    of_a_team["spec"]["template"]["metadata"] = {"labels": {"team": "t5"}}
    known, changes = followed(DEFAULT, of_a_team, nodepool("cpu", families("m5")))
    chance, fewest_shown = random.Random(1), 1.0
    for step in range(600):
        number, group = chance.randrange(90), chance.choice(["web", "web", "ml"])
        labels = {GROUP: group, "serial": str(step), "rack": f"r{number % 40}", "team": f"t{number % 2 and number}"}
        raw = node(f"n{number}", "g5.xlarge" if group == "ml" else "m5.large", labels)
        known.drop("Node", raw)  # or its labels would count as flapping
        if step < 350 and chance.random() < 0.9:
            known.put("Node", raw)
        if step % 20 == 0 and step > 100:  # the policy comes once the nodes are there
            changes.follow(rules.declared)
            assert rules.inventory_of(known, changes.distinct_nodes()) == rules.inventory_of(known, known.nodes())
            shown = [example for example in changes.distinct_nodes() if example.labels["serial"] != "*"]
            fewest_shown = min(fewest_shown, len(shown) / len(known.nodes()))
    assert fewest_shown < 0.5
