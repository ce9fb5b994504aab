"""`check` on the kinds of NVIDIA's NIM and Dynamo operators."""

import json

import pytest
import yaml

from tests.builders import GPU, GPU_TOLERATION
from tests.in_process import accelgate

ONE_GPU = {"limits": {GPU: 1}}


def checked(api_version, kind, spec, output="json"):
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "llm"}, "spec": spec}
    return accelgate("check", "-", "-o", output, stdin=json.dumps(manifest)).stdout


def verdicts(*manifest):
    return [result["verdict"] for result in json.loads(checked(*manifest))["results"]]


def service(resources=None, **main):
    extra = {"tolerations": [GPU_TOLERATION], "mainContainer": {"image": "i", **main}}
    return {"resources": resources, "extraPodSpec": extra}


@pytest.mark.parametrize(
    ("spec", "verdict"), [({"resources": ONE_GPU}, "accelerated"), ({"tolerations": [GPU_TOLERATION]}, "unknown")]
)
def test_a_nimservice_is_never_taken_for_a_cpu_pod(spec, verdict):
    assert verdicts("apps.nvidia.com/v1alpha1", "NIMService", spec) == [verdict]


@pytest.mark.parametrize(
    ("written", "verdict"),
    [
        (service({"limits": {"gpu": "2"}}), "accelerated"),
        (service({"limits": {"gpu": "1", "gpuType": "amd.com/gpu"}}), "accelerated"),
        (service({"limits": {"custom": {"nvidia.com/mig-1g.10gb": "1"}}}), "accelerated"),
        (service() | {"extraPodSpec": {"mainContainer": {"resources": ONE_GPU}}}, "accelerated"),
        (service({"limits": {"gpu": "0"}}), "fenced"),
        (service(), "rejected"),
        (service() | {"extraPodMetadata": {"annotations": {"accelgate.io/allow": "big image"}}}, "exempt"),
    ],
)
def test_each_of_dynamos_services_is_a_pod(written, verdict):
    assert verdicts("nvidia.com/v1alpha1", "DynamoGraphDeployment", {"services": {"A": written}}) == [verdict]
    assert verdicts("nvidia.com/v1alpha1", "DynamoComponentDeployment", written) == [verdict]


def test_changes_are_written_into_dynamos_own_fields():
    worker = {"resources": {"limits": {"gpu": "1"}}, "extraPodSpec": {"mainContainer": {"image": "i"}}}
    patched = yaml.safe_load(checked("nvidia.com/v1alpha1", "DynamoComponentDeployment", worker, "yaml"))["spec"]
    assert patched["resources"] == worker["resources"]
    assert patched["extraPodSpec"]["mainContainer"] == {"image": "i"}
    assert "nodeAffinity" in patched["extraPodSpec"]["affinity"]
