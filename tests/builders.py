"""Pods, policies and reviews for tests, and ways to run them through the product."""

import base64
import copy
import json
import subprocess
from typing import NamedTuple

import jsonpatch
import pytest

from devcluster import ROOT
from devcluster.process import clean_environment
from devcluster.server import ACCELGATE
from webhook.decision.engine import decide
from webhook.kube import dig
from webhook.kube.selectors import INSTANCE_TYPE, REQUIRED, Selection, required_terms
from webhook.kube.snapshot import Snapshot
from webhook.kube.taints import Taint
from webhook.policy.load import load_policy, validate
from webhook.policy.model import Policy, with_discovery

GPU, NEURON, CORE, EFA = "nvidia.com/gpu", "aws.amazon.com/neuron", "aws.amazon.com/neuroncore", "vpc.amazonaws.com/efa"
PRESENT = "nvidia.com/gpu.present"
EVERYTHING = [{"operator": "Exists"}]
GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
EXAMPLES = ROOT / "examples"
MANIFESTS = ROOT.parent / "shared" / "manifests"
DEFAULT = Policy()

needs_manifests = pytest.mark.skipif(not MANIFESTS.exists(), reason="the public manifests are not here")


def container(limits=None, name="main", requests=None, **more):
    resources = {side: amounts for side, amounts in (("limits", limits), ("requests", requests)) if amounts}
    return {"name": name, "image": "app", **({"resources": resources} if resources else {}), **more}


def pod(limits=None, *, annotations=None, metadata=None, **spec):
    meta = {"name": "p", **({"annotations": annotations} if annotations else {}), **(metadata or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": {"containers": [container(limits)], **spec}}


def workload(kind, template, name="w"):
    labels = {"app": name}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": template["metadata"] | {"labels": labels}, "spec": template["spec"]},
    }
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def need(key, operator, *values):
    return {"key": key, "operator": operator, **({"values": list(values)} if values else {})}


def required(*terms):
    terms = [{"matchExpressions": term} if isinstance(term, list) else term for term in terms]
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}


def owned_by(kind, name="owner"):
    return {"ownerReferences": [{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": True}]}


def node(name, instance_type=None, labels=None, taints=(), devices=None, **metadata):
    labels = {**({INSTANCE_TYPE: instance_type} if instance_type else {}), **(labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"taints": [Taint.parse(text)._asdict() for text in taints]},
        "status": {"allocatable": devices or {}},
    }


def nodepool(name, *requirements, taints=(), labels=None, annotations=None, **spec):
    taints = [Taint.parse(text)._asdict() for text in taints]
    template = {"metadata": {"labels": labels or {}}, "spec": {"requirements": list(requirements), "taints": taints}}
    metadata = {"name": name, "annotations": annotations or {}}
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": metadata,
        "spec": {"template": template, **spec},
    }


def families(*names):
    return need("karpenter.k8s.aws/instance-family", "In", *names)


def pool(name="gpu", accelerator="nvidia", **more):
    return {"name": name, "accelerator": accelerator, **more}


def policy(*pools, **more):
    return Policy(validate({"pools": list(pools), **more}, "test"))


def example_policy(name):
    return load_policy(str(EXAMPLES / name / "policy.yaml"))


def snapshot(*objects):
    known = Snapshot()
    for each in objects:
        known.put(each["kind"], each)
    return known


def discovered(*objects, rules=DEFAULT):
    return with_discovery(rules, snapshot(*copy.deepcopy(objects)))


class Judged(NamedTuple):
    decision: object
    pod: dict

    @property
    def verdict(self):
        return self.decision.verdict

    @property
    def codes(self):
        return [reason.code for reason in self.decision.reasons]

    @property
    def tolerated(self):
        return [toleration.get("key") for toleration in self.pod["spec"].get("tolerations") or ()]

    @property
    def terms(self):
        return required_terms(self.pod["spec"])

    def limits(self, position=0):
        return dig(self.pod["spec"]["containers"][position], "resources", "limits")

    def admits(self, instance_type=None, labels=None):
        return Selection.of(self.pod["spec"], self.terms).admits(
            "n", node("n", instance_type, labels)["metadata"]["labels"]
        )


def judge(raw, policy=DEFAULT, known=None, namespace="team", requester="someone", **how):
    """Decide and apply the patch. Every use also checks that the input is left alone and that the result is stable."""
    before, known = copy.deepcopy(raw), known or Snapshot()
    decision = decide(raw, namespace, requester, policy, known, **how)
    assert raw == before
    patched = jsonpatch.apply_patch(raw, json.loads(json.dumps(decision.patch)))
    again = decide(patched, namespace, requester, policy, known, **how)
    assert (again.verdict, again.patch) == (decision.verdict, [])
    return Judged(decision, patched)


def review(raw, **request):
    resource = {"group": "", "version": "v1", "resource": "pods"}
    defaults = {"uid": "u-1", "operation": "CREATE", "resource": resource, "namespace": "team", "object": raw}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": defaults | request}


def patch_of(response):
    return json.loads(base64.b64decode(response["patch"])) if "patch" in response else []


def accelgate(*arguments, stdin=""):
    """Run the command in a new Python. Unless the test is about the process, use `in_process.accelgate`."""
    command = [*ACCELGATE, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=clean_environment(), timeout=120)
    assert "Traceback" not in done.stderr
    return done
