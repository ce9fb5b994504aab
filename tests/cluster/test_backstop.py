"""The ValidatingAdmissionPolicy that stands in while no replica answers."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devcluster.objects import add_nodes, apply, pods_in
from devcluster.process import wait_for
from devcluster.release import NAME, installed
from tests.builders import (
    GPU,
    PRESENT,
    accelgate,
    discovered,
    families,
    need,
    node,
    nodepool,
    pod,
    policy,
    required,
    workload,
)
from tests.cluster.helpers import AIMED, by_the_backstop, create, dry_run, wait_for_backstop
from tests.strategies import CPU_NODES, POOL_NODES, pods, pool_sets
from tests.test_properties import KNOWN
from webhook.check.submit import apply_defaults, clone
from webhook.decision.engine import decide
from webhook.kube.snapshot import Snapshot
from webhook.registration.backstop import backstop, backstop_fields
from webhook.registration.objects import BACKSTOPS, BINDINGS

pytestmark = pytest.mark.slow


def test_it_stands_in_for_a_dead_webhook_and_stands_aside_for_a_live_one(plane, new_namespace):
    namespace, warned = new_namespace("enforce"), new_namespace("warn")
    add_nodes(plane, [node("gpu", "g5.xlarge", {"role": "gpu"}, [f"{GPU}:NoSchedule"])])
    with installed(plane, {}) as release:
        release.wait_until_called(warned)
        wait_for(lambda: release.replicas[0].http.get("/policy").json()["pools"], "discovery")
        release.wait_until_in_force()
        release.replicas[0].kill()
        wait_for_backstop(plane, namespace, pod(nodeSelector={"role": "gpu"}))
        for raw, field in (
            (AIMED, "spec.tolerations"),
            (pod(nodeSelector={"role": "gpu"}), "spec.nodeSelector"),  # a discovered pool's label
            (pod(affinity=required([need(PRESENT, "Exists")])), "spec.affinity"),
        ):
            response = create(plane, namespace, raw)
            assert by_the_backstop(response)
            assert all(words in response.text for words in (field, "accelgate.io/allow"))
        assert create(plane, warned, AIMED).is_success
        assert all(create(plane, namespace, raw).is_success for raw in (pod(), pod({GPU: 1}), pod({GPU: 0})))
        done = accelgate("verify", "--kubeconfig", plane.kubeconfig, "-n", namespace)
        assert (done.returncode, [line[:20] for line in done.stdout.splitlines()]) == (
            1,
            [f"not called  {namespace}: "[:20], "backstop    in force"],
        )

        server = release.restart()
        release.wait_until_called(namespace)
        assert "enforce.validate.accelgate.io" in create(plane, namespace, AIMED).json()["message"]
        assert [each["action"] for each in server.events("admission")] == ["denied"]
        assert server.metric("accelgate_admissions_total", webhook="validate", verdict="rejected") == 1


ASKING = [
    pod(annotations={"accelgate.io/gpu": "1"}),
    pod({GPU: 1}, annotations={"accelgate.io/model": "a100"}),
    pod({GPU: 1}, annotations={"accelgate.io/efa": "1"}),
]


def test_a_pod_that_asks_by_annotation_waits_for_the_webhook(plane, new_namespace):
    patched = [new_namespace(mode) for mode in ("enforce", "redirect", "warn")]
    audited = new_namespace("audit")
    with installed(plane, {}) as release:
        release.wait_until_in_force()
        release.replicas[0].kill()
        wait_for_backstop(plane, patched[-1], ASKING[0])
        for namespace, raw in itertools.product(patched, ASKING):
            response = dry_run(plane, namespace, raw)
            assert (by_the_backstop(response), "accelgate did not answer" in response.text) == (True, True)
        assert dry_run(plane, audited, ASKING[0]).is_success
        assert dry_run(plane, patched[0], pod(annotations={"accelgate.io/gpu": "0"})).is_success

        apply(plane, patched[0], [workload("Deployment", ASKING[0])])
        path = f"/apis/apps/v1/namespaces/{patched[0]}/deployments/w"
        wait_for(lambda: "did not answer" in str(plane.call("GET", path).get("status")), "the denial")
        release.restart()
        [created] = wait_for(lambda: pods_in(plane, patched[0]), "the controller to try again", 120)
        assert created["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"}


def test_it_denies_nothing_that_the_running_webhook_admits(plane, new_namespace):
    crowded = {"accelgate.io/model": "t4", "filler": "x" * (256 * 1024 - 30)}
    too_long = required(*[[need(PRESENT, "Exists"), need(f"key-{number}", "Exists")] for number in range(200)])
    unusual = [
        pod(annotations=crowded),
        pod(affinity=too_long),
        pod(affinity=too_long, runtimeClassName="nvidia"),
        *ASKING,
    ]
    generated, admitted = examples(pods(), 600), 0
    namespaces = [new_namespace(mode) for mode in ("enforce", "redirect", "warn")]
    add_nodes(plane, [node("launched", "g5.xlarge", {"karpenter.sh/nodepool": "gpu"})])
    with installed(plane, {}) as release:
        release.wait_until_in_force()
        release.replicas[0].kill()
        wait_for_backstop(plane, namespaces[-1], ASKING[0])
        release.restart()
        for number, namespace in enumerate(namespaces):
            release.wait_until_called(namespace)
            for raw in [*unusual, *generated[number::3]]:
                response = dry_run(plane, namespace, raw)
                assert not by_the_backstop(response), raw
                admitted += response.is_success and "accelgate.io/" in str(raw)
    assert admitted > 50


def delete_by_label(kinds):
    return lambda release: release.plane.tool("kubectl", "delete", kinds, "-l", "app.kubernetes.io/name=accelgate")


REGISTRATIONS = "mutatingwebhookconfigurations,validatingwebhookconfigurations"
WAYS_OFF = {
    "the off switch": delete_by_label(f"validatingadmissionpolicybindings,{REGISTRATIONS}"),
    "the first release's off switch": delete_by_label(REGISTRATIONS),
    "uninstall": lambda release: release.uninstall(),
    "backstop: false": lambda release: release.upgrade({"backstop": False}),
}


@pytest.mark.parametrize("way", WAYS_OFF)
def test_nothing_is_left_that_can_deny_a_pod(plane, new_namespace, way):
    namespace = new_namespace("enforce")
    with installed(plane, {}) as release:
        release.wait_until_in_force()
        release.replicas[0].kill()
        wait_for_backstop(plane, namespace)
        WAYS_OFF[way](release)
        assert wait_for(lambda: all(dry_run(plane, namespace, raw).is_success for raw in (AIMED, ASKING[0])), way)


NODEPOOLS = [
    nodepool("cpu", families("m5")),
    nodepool("gpu", families("g5"), labels={"role": "gpu"}, taints=[f"{GPU}:NoSchedule"]),
    nodepool("any"),
]
EXEMPTIONS = [
    {"labels": {"app": "warm"}},
    {"serviceAccounts": ["def*"], "namespaces": ["other"]},
    {"requesters": ["nobody"]},
]
policies = st.builds(
    lambda pools, found, **keys: discovered(*found, rules=policy(*pools, **keys)),
    pool_sets,
    st.lists(st.sampled_from([*NODEPOOLS, *POOL_NODES.values(), *CPU_NODES]), max_size=4),
    guard=st.sampled_from([{}, {}, {}, {"aimed": "fence"}, {"selfDeclaredExemptions": False}]),
    exemptions=st.lists(st.sampled_from(EXEMPTIONS), max_size=2),
)
labels = st.sampled_from([{}] * 6 + [{"app": "warm"}, {"kueue.x-k8s.io/podset": "a"}])


def examples(strategy, count):
    found = []
    settings(max_examples=count)(given(strategy)(lambda each: found.append(each)))()
    return found


def test_it_never_denies_a_pod_that_the_engine_admits(plane, new_namespace):
    namespace, tally = new_namespace("enforce"), Counter()
    generated = [
        raw | {"metadata": raw["metadata"] | {"labels": own}} for raw, own in examples(st.tuples(pods(), labels), 1200)
    ]
    with installed(plane, {}, replicas=0):
        for number, rules in enumerate(examples(policies, 12)):
            fields = backstop_fields([{"backstop": backstop(rules, ())}])
            for each in fields["validations"]:
                each["message"] += f" ({number})"
            plane.call("PATCH", f"{BACKSTOPS}/{NAME}", {"spec": fields})
            canary = pod(nodeSelector={PRESENT: "true"})
            wait_for(
                lambda mark=f"({number})", canary=canary: mark in dry_run(plane, namespace, canary).text, "the rules"
            )
            for raw in generated[number::12]:
                denied, submitted = by_the_backstop(dry_run(plane, namespace, raw)), clone(raw)
                apply_defaults(submitted, toleration_plugin=True)
                known, blind = (decide(submitted, namespace, "admin", rules, each) for each in (KNOWN, Snapshot()))
                assert not denied or known.verdict == blind.verdict == "rejected", raw
                if known.verdict == blind.verdict == "rejected" and not raw["spec"].get("nodeName"):
                    tally["aimed" if known.reasons[0].code.startswith("aimed") else "other", denied] += 1
    assert not plane.call("GET", BINDINGS).get("items")
    print(f"the engine's denials that need no node, by whether the backstop catches them: {dict(tally)}")
    assert tally["aimed", True] >= 0.9 * (tally["aimed", True] + tally["aimed", False]) > 100


def test_one_that_is_no_longer_wanted_loses_its_owner_so_that_argo_cd_can_delete_it(plane):
    def owners():
        return plane.call("GET", f"{BACKSTOPS}/{NAME}")["metadata"].get("ownerReferences")

    with installed(plane, {}) as release:
        wait_for(owners, "an owner")
        release.replicas.pop().kill()
        release.start_replica("--no-backstop")
        wait_for(lambda: not owners(), "the owner to go")
