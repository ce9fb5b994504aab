import pytest

from tests.builders import container, pod
from webhook.kube.device_signs import device_sign


def with_variable(**variable):
    return {"initContainers": [container(env=[{"name": "A", "value": "all"}, variable])]}


def mounting(path):
    return {"volumes": [{"name": "v", "hostPath": {"path": path}}]}


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"runtimeClassName": "nvidia-cdi"}, "spec.runtimeClassName"),
        (with_variable(name="NVIDIA_VISIBLE_DEVICES", value="0,1"), "spec.initContainers[0].env[1]"),
        (with_variable(name="AMD_VISIBLE_DEVICES", valueFrom={"fieldRef": {}}), "spec.initContainers[0].env[1]"),
        *((mounting(it), "spec.volumes[0].hostPath") for it in ("/dev/neuron0", "/dev/", "/run/nvidia/mps")),
    ],
)
def test_a_sign_names_its_field(spec, field):
    assert device_sign(pod(**spec)["spec"]).field == field


@pytest.mark.parametrize(
    "spec",
    [
        {"runtimeClassName": "gvisor"},
        *(with_variable(name="NVIDIA_VISIBLE_DEVICES", value=it) for it in ("", "void", "none", None)),
        mounting("/dev/shm"),
        {"volumes": 7, "initContainers": [container(env={"NVIDIA_VISIBLE_DEVICES": "all"}), container(env=[[], 1])]},
    ],
)
def test_what_is_no_sign(spec):
    assert device_sign(pod(**spec)["spec"]) is None
