import json

from devcluster.objects import add_nodes, apply, settled_pods
from tests.builders import GPU, node, pod, pool
from tests.in_process import accelgate


def test_a_live_scan_uses_the_installed_policy_and_the_autoscalers_status(plane, enforcing):
    namespace = enforcing({"pools": [pool("installed", instanceTypes=["g5.xlarge"])]})
    add_nodes(
        plane, [node(name, "g5.xlarge", {"eks.amazonaws.com/nodegroup": "gpu"}, devices={GPU: "1"}) for name in "ab"]
    )
    apply(plane, namespace, [pod({GPU: 1})])
    settled_pods(plane, namespace, 1)
    status = "--from-literal=status=nodeGroups: [{name: gpu, health: {cloudProviderTarget: 2, minSize: 2}}]"
    plane.tool("kubectl", "create", "configmap", "-n", "kube-system", "cluster-autoscaler-status", status)
    done = accelgate("scan", "--kubeconfig", plane.kubeconfig, "-o", "json")
    plane.tool("kubectl", "delete", "configmap", "-n", "kube-system", "cluster-autoscaler-status")

    report = json.loads(done.stdout)
    assert (report["cluster"], report["policy"], report["unchecked"]) == ("local", "ConfigMap accelgate/accelgate", [])
    assert [(it["pool"], it["heldBy"], it["usedBy"]) for it in report["nodes"]] == [
        ("installed", ["its group gpu has a minimum size of 2"], []),
        ("installed", [], [f"Pod {namespace}/p"]),
    ]
