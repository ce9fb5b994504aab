"""`check --live` reads other people's workloads, and prints none of their secrets."""

import json

from devcluster.objects import apply
from tests.builders import GPU, accelgate, pod, workload


def test_the_json_report_has_no_env_args_or_foreign_annotation(plane, new_namespace):
    namespace, secret = new_namespace(), "hunter2hunter2"
    template = pod({GPU: "1"}, annotations={"example.com/token": secret})
    template["spec"]["containers"][0] |= {"env": [{"name": "PASSWORD", "value": secret}], "args": [secret]}
    apply(plane, namespace, [workload("Deployment", template, "shop")])
    done = accelgate("check", "--live", "-n", namespace, "-o", "json", "--kubeconfig", plane.kubeconfig)
    [result] = json.loads(done.stdout)["results"]
    assert (result["name"], result["verdict"]) == ("shop", "accelerated")
    assert secret not in done.stdout + done.stderr
