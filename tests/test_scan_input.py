"""Dumps, price lists and kubeconfigs as people have them, an API server under strain, and output that fails."""

import codecs
import gc
import io
import json
import os
import subprocess
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from devcluster.process import clean_environment
from devcluster.server import ACCELGATE
from tests import in_process
from tests.builders import GPU_TOLERATION, accelgate, container, owned_by, pod
from tests.scanned import CPU, gpu_node, running
from webhook.capacity.offerings import Offering
from webhook.capacity.prices import load_prices
from webhook.cluster.client import Cluster, ClusterError
from webhook.documents.objects import objects_in
from webhook.documents.reader import stream_documents
from webhook.errors import InputError
from webhook.registration.objects import MUTATING, VALIDATING

PODS = [running(containers=[container(args=["}\n{ é" * 150])]) for _ in range(1200)]
OBJECTS = [*PODS, gpu_node(), CPU]


def as_list(items, **options):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, **options)


def streamed(data):
    return (each.raw for document in stream_documents(io.BytesIO(data), "dump") for each in objects_in([document])[0])


FORMS = {
    "kubectl": lambda: as_list(OBJECTS, indent=4).encode(),
    "one line": lambda: as_list(OBJECTS, ensure_ascii=False).encode(),
    "array": lambda: ("[\n" + ",\n".join(map(json.dumps, OBJECTS)) + "\n]").encode(),
    "jq": lambda: "\n".join(json.dumps(each, indent=2) for each in OBJECTS).encode(),
    "cat": lambda: f"{as_list(PODS, indent=4)}\n{json.dumps(OBJECTS[-2])}\n{as_list([CPU])}\n".encode(),
    "powershell": lambda: as_list(OBJECTS, indent=4).replace("\n", "\r\n").encode("utf-16"),
    "notepad": lambda: codecs.BOM_UTF8 + as_list(OBJECTS).encode(),
    "api": lambda: "\n".join(
        json.dumps(
            {"kind": f"{items[0]['kind']}List", "items": [{k: v for k, v in it.items() if k != "kind"} for it in items]}
        )
        for items in (PODS, OBJECTS[-2:])
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_large_dump_is_streamed_in_any_form(form):
    data = FORMS[form]()
    assert len(data) > 1.5 * 2**20
    assert list(streamed(data)) == OBJECTS


def test_memory_does_not_grow_with_the_dump():
    def peak(copies):
        data = as_list(PODS * copies).encode()
        tracemalloc.start()
        assert sum(1 for _ in streamed(data)) == len(PODS) * copies
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3) < 1.2 * peak(1)


def test_a_dump_that_was_cut_short_is_an_error():
    with pytest.raises(InputError, match=r"dump:1: not valid JSON after item 1,\d+ .*export it again"):
        list(streamed(as_list(OBJECTS).encode()[:-5000]))


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([running()], "no nodes"),
        ([CPU, running(tolerations="all")], "spec.tolerations must be a list"),
        ([CPU, running(containers=[7])], "spec.containers[0] must be a mapping"),
        ([CPU, running() | {"status": {"conditions": "fine"}}], "status.conditions must be a list"),
    ],
)
def test_a_bad_dump_is_named(objects, words):
    done = in_process.accelgate("scan", "--from", "-", stdin=json.dumps(objects))
    assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


def test_a_dump_with_no_nodes_fails_but_explains_its_waiting_pods():
    pods = [running({"nvidia.com/gpu": 1}, nodeName=None), running(created="2026-01-02T00:00:00Z")]
    done = in_process.accelgate("scan", "--from", "-", stdin=json.dumps(pods))
    assert (done.returncode, "pending-pod" in done.stdout, "no nodes" in done.stderr) == (2, True, True)


@pytest.mark.parametrize(
    "data",
    [
        b"instance_type,usd_per_hour\ng5.xlarge,0.4\n",
        b'Our prices\r\n\r\nUSD per hour;Instance Type\r\n0,40;"g5.xlarge"\r\n;\r\n',
        "instance_type\tusd_per_hour\ng5.xlarge \t$0.40".encode("utf-16"),
    ],
)
def test_a_price_list_stands_in_for_the_types_that_it_names(data, tmp_path):
    (tmp_path / "ours.csv").write_bytes(data)
    prices = load_prices(str(tmp_path / "ours.csv"))
    assert [prices.of(Offering(name)).hourly for name in ("g5.xlarge", "p5.48xlarge")] == [0.4, 55.04]


@pytest.mark.parametrize("rows", ["a,-1", "a,nan", "a,", "a,1,5", 'a,"1,006"', "a,1\na,2", ",1", "Total,9"])
def test_a_bad_price_names_its_line(rows, tmp_path):
    (tmp_path / "ours.csv").write_text(f"instance_type,usd_per_hour\n{rows}")
    with pytest.raises(InputError, match=r"ours\.csv:[23]: .*; (write|keep)"):
        load_prices(str(tmp_path / "ours.csv"))


def kubeconfig(path, name, server, current=True, user=None):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name if current else "",
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server}}],
        "users": [{"name": name, "user": user or {"token": "t"}}],
    }
    path.write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize("order", ["a b", "b a", "empty missing b a", "undecided b a", "a-elsewhere b a"])
def test_a_kubeconfig_list_gives_the_cluster_that_kubectl_takes(order, tools, tmp_path, monkeypatch):
    for port, name in enumerate(["a", "b", "undecided", "a-elsewhere"], 1):
        kubeconfig(tmp_path / name, name.partition("-")[0], f"https://127.0.0.1:{port}", name != "undecided")
    (tmp_path / "empty").touch()
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in order.split()))
    view = json.loads(subprocess.check_output([tools / "kubectl", "config", "view", "--minify", "-o", "json"]))
    cluster = Cluster()
    assert (cluster.name, cluster.host) == (view["current-context"], view["clusters"][0]["cluster"]["server"])


@pytest.fixture
def serving(tmp_path):
    """Serves `answer(path, query)`, and returns a kubeconfig for it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, body = self.server.answer(url.path, parse_qs(url.query))
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            """Admit the object as it is, with the server's warnings."""
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201)
            for warning in self.server.warnings:
                self.send_header("Warning", f"299 - {json.dumps(warning)}")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def start(answer, warnings=(), **more):
        server.answer, server.warnings = answer, warnings
        return kubeconfig(tmp_path / "config", "strained", f"http://127.0.0.1:{server.server_port}", **more)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield start
        server.shutdown()


def page(names, token=""):
    return 200, {"items": [{"metadata": {"name": name}} for name in names], "metadata": {"continue": token}}


@pytest.mark.parametrize(("resume", "rest"), [("newer", "c"), ("", "abc")])
def test_a_list_survives_a_429_and_an_expired_token(serving, resume, rest):
    answers = iter([(429, {}), page("ab", "old"), (429, {}), (410, {"metadata": {"continue": resume}}), page(rest)])
    tokens = []

    def answer(_path, query):
        tokens.append(query.get("continue", [""])[0])
        return next(answers)

    assert [it["metadata"]["name"] for it in Cluster(serving(answer)).items("/api/v1/pods")] == ["a", "b", "c"]
    assert tokens == ["", "", "old", "old", resume]


@pytest.mark.parametrize("status", [410, 429])
def test_a_list_does_not_try_for_ever(serving, status):
    with pytest.raises(ClusterError):
        list(Cluster(serving(lambda *_: (status, {}))).items("/api/v1/pods"))


FAILING_PLUGIN = {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "false"}}


@pytest.mark.programs
@pytest.mark.parametrize(("user", "words"), [(None, "no node could be read"), (FAILING_PLUGIN, "credential plugin")])
def test_a_scan_that_reads_no_nodes_fails(serving, user, words):
    done = accelgate("scan", "--kubeconfig", serving(lambda *_: (403, {"message": "forbidden"}), user=user))
    assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


@pytest.mark.programs
@pytest.mark.parametrize("output", ["text", "json"])
def test_output_that_fails_is_not_a_finding(output):
    def scan_into(file):
        command, dump = [*ACCELGATE, "scan", "--from", "-", "-o", output], json.dumps([gpu_node(), running()])
        done = subprocess.run(
            command, input=dump, stdout=file, stderr=subprocess.PIPE, text=True, env=clean_environment()
        )
        os.close(file)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    assert scan_into(writer) == (141, "")
    if os.path.exists("/dev/full"):  # noqa: PTH110
        assert scan_into(os.open("/dev/full", os.O_WRONLY)) == (2, "error: the output: No space left on device\n")


def test_json_and_yaml_escape_what_drives_a_terminal():
    text, stray = "é\x9b2J\u202e\x7f\U000e0001", running()
    stray["metadata"] |= owned_by("Thing", text)
    as_json = in_process.accelgate("scan", "--from", "-", "-o", "json", stdin=json.dumps([gpu_node(), stray])).stdout
    notes = {"one": text, "two": "a\n\u202eb", "three": "é"}
    as_yaml = in_process.accelgate("check", "-", "-o", "yaml", stdin=json.dumps(pod(annotations=notes))).stdout
    assert (as_json + as_yaml).replace("\n", "").isprintable()
    assert json.loads(as_json)["nodes"][0]["heldBy"] == [f"Thing team/{text}"]
    assert yaml.safe_load(as_yaml)["metadata"]["annotations"] == notes


@pytest.mark.parametrize("command", [["scan"], ["explain", "no-such-pod"]])
def test_a_command_leaves_the_cycle_collector_on(command):
    done = in_process.accelgate(*command, "--from", "-", stdin=as_list([gpu_node(), running()]))
    assert done.stdout or "there is no pod no-such-pod" in done.stderr
    assert gc.isenabled()


POLICY = "version: 1\n"
WEBHOOK = {"name": "enforce.accelgate.io", "clientConfig": {"service": {"namespace": "guard", "name": "gate"}}}


def installed_cluster(policy=POLICY, stray=None):
    """Return the answers of a cluster with accelgate in the namespace `guard`. It has no API group but the core one."""
    namespace = {"metadata": {"name": "guard"}}
    registrations = {"items": [{"metadata": {"name": "gate"}, "webhooks": [WEBHOOK]}]}
    objects = {
        MUTATING: registrations,
        VALIDATING: registrations,
        "/api/v1/nodes": {"items": [gpu_node(), CPU]},
        "/api/v1/namespaces": {"items": [namespace]},
        "/api/v1/namespaces/guard": namespace,
        "/api/v1/namespaces/guard/configmaps/gate": {"data": {"policy.yaml": policy}},
        "/api/v1/pods": {"items": [stray] if stray else []},
        "/api/v1/namespaces/guard/pods/stray": stray,
    }
    return lambda path, _query: (200, objects.get(path, {}))


@pytest.mark.parametrize(
    ("command", "words"),
    [(["scan"], "guard is an excluded namespace"), (["explain", "guard/stray"], '"verdict": "exempt"')],
)
def test_a_policy_file_exempts_the_webhooks_namespace_as_the_installed_policy_does(serving, tmp_path, command, words):
    stray = running(namespace="guard", tolerations=[GPU_TOLERATION])
    stray["metadata"]["name"] = "stray"
    config = serving(installed_cluster(stray=stray))
    (tmp_path / "policy.yaml").write_text(POLICY)

    def report(*options):
        return json.loads(in_process.accelgate(*command, "--kubeconfig", config, "-o", "json", *options).stdout)

    installed, from_file = report(), report("--policy", tmp_path / "policy.yaml")
    assert words in json.dumps(from_file)
    assert installed.pop("policy") == "ConfigMap guard/gate"
    assert from_file.pop("policy") == str(tmp_path / "policy.yaml")
    assert from_file == installed


@pytest.mark.parametrize(("policy", "status", "label"), [(POLICY, 0, "waiting"), ("version: [", 1, "problem")])
def test_verify_waits_for_a_replica_with_a_bad_policy_file_only_if_the_installed_one_is_good(
    serving, policy, status, label
):
    # As a replica of release 0.2.0 words them.
    problem = "the last good policy stays in use: its file is bad; the log says why"
    warnings = [
        "accelgate: mutate was called in mode enforce",
        "accelgate: validate was called in mode enforce",
        f"accelgate: problem: {problem}",
    ]
    done = in_process.accelgate("verify", "--kubeconfig", serving(installed_cluster(policy), warnings=warnings))
    lines = done.stdout.splitlines()
    assert lines[0] == "ok          guard: both webhooks are called, in mode enforce"
    assert [line.split()[0] for line in lines if line.endswith(problem)] == [label]
    assert done.returncode == status
