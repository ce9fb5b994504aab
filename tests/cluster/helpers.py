import base64
import json
import ssl

import yaml

from devcluster.objects import pods_in
from devcluster.process import wait_for
from devcluster.release import NAME, NAMESPACE
from tests import in_process
from tests.builders import CORE, EVERYTHING, EXAMPLES, GPU_TOLERATION, NEURON, accelgate, pod
from webhook.registration.objects import MUTATING, VALIDATING
from webhook.tls.certificates import from_pem
from webhook.tls.shared_ca import bundle_of, secret_field

REGISTRATIONS = (f"{MUTATING}/zz-{NAME}", f"{VALIDATING}/{NAME}")
SECRET = f"/api/v1/namespaces/{NAMESPACE}/secrets/{NAME}-ca"
NEURON_POD, AIMED = pod({CORE: 1}), pod(tolerations=[GPU_TOLERATION])


def bundles(plane):
    return {bundle_of(each) for path in REGISTRATIONS for each in plane.call("GET", path)["webhooks"]}


def set_bundles(plane, pem):
    value = base64.b64encode(pem).decode()
    for path in REGISTRATIONS:
        count = len(plane.call("GET", path)["webhooks"])
        plane.call(
            "PATCH",
            path,
            [{"op": "add", "path": f"/webhooks/{n}/clientConfig/caBundle", "value": value} for n in range(count)],
        )


def served(server):
    return from_pem(ssl.get_server_certificate((server.host, server.port)).encode())[0]


def stored_ca(plane):
    return next(iter(from_pem(secret_field(plane.http.get(SECRET).json(), "ca.crt"))), None)


def is_patched(response):
    return response.is_success and any(each["key"] == NEURON for each in response.json()["spec"]["tolerations"])


def behaviour(plane, namespace):
    drifting, aimed = dry_run(plane, namespace, pod(tolerations=EVERYTHING)), dry_run(plane, namespace, AIMED)
    return {
        "patched": is_patched(dry_run(plane, namespace, NEURON_POD)),
        "fenced": "affinity" in drifting.json()["spec"],
        "denied": aimed.status_code == 403,
        "warnings": len(aimed.headers.get_list("warning")),
    }


NOTHING = {"patched": False, "fenced": False, "denied": False, "warnings": 0}
MODES = {
    "enforce": {"patched": True, "fenced": True, "denied": True, "warnings": 0},
    "redirect": {"patched": True, "fenced": True, "denied": False, "warnings": 1},
    "warn": NOTHING | {"patched": True, "warnings": 1},
    "audit": NOTHING,
}


def create(plane, namespace, raw, **query):
    named = raw | {
        "metadata": {key: value for key, value in raw["metadata"].items() if key != "name"} | {"generateName": "p-"}
    }
    return plane.http.post(f"/api/v1/namespaces/{namespace}/pods", json=named, params=query)


def dry_run(plane, namespace, raw):
    return create(plane, namespace, raw, dryRun="All")


def by_the_backstop(response):
    return response.status_code == 403 and "ValidatingAdmissionPolicy" in response.text


def wait_for_backstop(plane, namespace, aimed=AIMED):
    """The API server loads changed admission policies only once a second. No replica may be answering."""
    wait_for(lambda: by_the_backstop(dry_run(plane, namespace, aimed)), "the backstop")


def policy_file(example):
    return yaml.safe_load((EXAMPLES / example / "policy.yaml").read_text())


def bound_to(plane, namespace, name):
    def node():
        return next(
            (it["spec"].get("nodeName") for it in pods_in(plane, namespace) if it["metadata"]["name"] == name), None
        )

    return wait_for(node, f"{name} to be bound")


def wait_for_snapshot(release, node):
    """Until the webhook knows this accelerator node."""
    pinned = pod(nodeName=node)
    wait_for(
        lambda: release.replicas[0].http.post("/mutate", json=pinned).json()["results"][0]["verdict"] == "rejected",
        "the node watch",
    )


def scan(plane, *arguments):
    """Every live scan is also compared with a scan of the cluster's dump."""
    common = ["-o", "json", "--startup-time=0s", "--kubeconfig", plane.kubeconfig, "--context=local", *arguments]
    live = accelgate("scan", *common)
    kinds = "pods,nodes,daemonsets,pdb,namespaces,mutatingwebhookconfigurations,configmaps"
    dump = plane.tool("kubectl", "get", kinds, "-A", "-o", "yaml")
    # Unlike a real cluster, this one has no system pods, and the scan would take its dump for one made without -A.
    for namespace in ("kube-system", "default"):
        ended = pod(metadata={"name": "ended", "namespace": namespace}) | {"status": {"phase": "Succeeded"}}
        dump += f"---\n{json.dumps(ended)}\n"
    from_dump = in_process.accelgate("scan", "--from", "-", *common, stdin=dump)
    report, same = json.loads(live.stdout), json.loads(from_dump.stdout)
    assert all(report[key] == same[key] for key in ("nodes", "totals")), from_dump.stdout + live.stdout
    # Only a live scan can be sure that accelgate is not installed, which is a step of some fixes.
    assert [it | {"fix": ""} for it in report["findings"]] == [it | {"fix": ""} for it in same["findings"]]
    assert live.returncode == bool(report["findings"])
    return report
