import json
import shutil

import pytest
import yaml

from devcluster import ROOT
from scripts import refresh_instance_types
from tests.builders import (
    judge,
    pod,
    policy,
)
from webhook.capacity.instances import instance_table
from webhook.errors import InputError
from webhook.policy.load import load_policy, parse_policy

POOL = "pools:\n- {name: a, accelerator: nvidia, labels: {a: b}, %s}\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pool: []", "pool: unknown key; the nearest valid one is pools"),
        (POOL % "instancetype: [x]", "pools[0].instancetype: unknown key; the nearest valid one is instanceTypes"),
        ("guard: {drift: reject}", "guard.drift: unknown key; the nearest valid one is drifting"),
        ("accelerators: {x: {resource: []}}", "nearest valid one is resources"),
        ("guard: {aimed: deny}", "guard.aimed: must be 'reject' or 'fence'"),
        ("version: 2", "reads version 1"),
        ("pools: [{name: a, accelerator: nvidea, labels: {a: b}}]", "nearest valid one is nvidia"),
        ("pools: [{accelerator: nvidia}]", "pools[0].name: is missing"),
        ("pools: [{name: a, accelerator: nvidia}]", "nothing tells its nodes from CPU nodes"),
        ("pools: [{name: a, accelerator: nvidia, instanceTypes: [m5.large]}]", "CPU nodes can be m5.large too"),
        (POOL % "taints: ['a=b:NoSchedul']", "did you mean NoSchedule"),
        (POOL % "taints: ['a=b']", "pools[0].taints[0]"),
        (POOL % "sharedLabels: {a: 'b c'}", "not a label value"),
        (POOL % "hugepages2Mi: 3Mi", "multiple of 2Mi"),
        (POOL % "efa: auto" + "- {name: a, accelerator: nvidia, labels: {a: c}}", "another pool is called a"),
        ("exemptions: [{reason: all}]", "would exempt every pod"),
        ("accelerators: {x: {taintKeys: [x]}}", "no pod could request it"),
        ("accelerators: {x: {resources: [nvidia.com/gpu]}}", "nvidia has nvidia.com/gpu too"),
        (POOL % "reservedTaints: ['nvidia.com/gpu=a:NoSchedule']", "every nvidia pod tolerates nvidia.com/gpu"),
        (POOL % "taints: ['a:NoSchedule'], reservedTaints: ['a:NoSchedule']", "is under taints too"),
        ("steering: closed", "steering: must be 'open' or 'declared'"),
        ("- a", "the policy: must be a mapping"),
        ("version: 1\n---\npools: []", "one document"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(text, words):
    with pytest.raises(InputError) as error:
        parse_policy(text.encode(), "p.yaml")
    assert str(error.value).startswith("p.yaml:")
    assert words in str(error.value)


@pytest.mark.parametrize("text", ["", "# nothing\n", "version: 1\npools:\n", '{"version": 1}'])
def test_an_empty_policy_is_the_default(text):
    assert parse_policy(text.encode(), "p").pools == ()


@pytest.mark.parametrize("value", ["true", "True", "on", "1.10", "010", "2024-01-01"])
def test_an_unquoted_label_value_is_kept_as_written(value):
    assert parse_policy((POOL % f"sharedLabels: {{k: {value}}}").encode(), "p").pools[0].shared_labels == {"k": value}


def test_a_version_1_file_with_every_key_opens_whole():
    stored = yaml.safe_load((ROOT / "tests" / "policy-v1.yaml").read_text())
    assert load_policy(str(ROOT / "tests" / "policy-v1.yaml")).settings.as_written() == stored | {"version": "1"}


def test_a_policy_changes_one_key_of_a_built_in_accelerator():
    changed = policy(accelerators={"nvidia": {"taintKeys": ["sku"]}})
    assert judge(pod({"nvidia.com/mig-1g.5gb": 1}), changed).tolerated == ["sku"]


def described(name, cpus, gib, interfaces, addresses, **more):
    cards = [{"MaximumNetworkInterfaces": interfaces, "BaselineBandwidthInGbps": 0.75}]
    return {
        "InstanceType": name,
        "Hypervisor": "nitro",
        "ProcessorInfo": {"SupportedArchitectures": ["x86_64"], "Manufacturer": "Intel"},
        "VCpuInfo": {"DefaultVCpus": cpus},
        "MemoryInfo": {"SizeInMiB": gib * 1024},
        "NetworkInfo": {"NetworkCards": cards, "Ipv4AddressesPerInterface": addresses},
        **more,
    }


def test_the_instance_table_is_refreshed_from_ec2s_description(tmp_path):
    table = shutil.copy(refresh_instance_types.TABLE, tmp_path / "table.csv")
    gpus = {"Gpus": [{"Name": "Z 100", "Manufacturer": "NVIDIA", "Count": 2, "MemoryInfo": {"SizeInMiB": 9000}}]}
    types = [described("m5.large", 2, 8, 3, 10), described("p9.xlarge", 4, 16, 4, 15, GpuInfo=gpus)]
    (tmp_path / "types.json").write_text(json.dumps({"InstanceTypes": types}))
    (tmp_path / "prices.csv").write_text("instance_type,usd_per_hour\np9.xlarge,2.5\n")
    refresh_instance_types.refresh(str(tmp_path / "types.json"), table, str(tmp_path / "prices.csv"))
    old, new = (set(path.read_text().splitlines()) for path in (refresh_instance_types.TABLE, table))
    assert new == old | {"p9.xlarge,amd64,2.5,4,16384,3920,14162,58,intel,nitro,,750,nvidia,z-100,2,9000,0,0"}


def test_the_refresh_works_out_the_allocatable_sizes_that_the_table_has():
    rows = [row for row in instance_table().values() if row.memory_mib]
    assert len(rows) > 1300
    for row in rows:
        sizes = refresh_instance_types.allocatable(row.cpus, row.memory_mib, row.allocatable_pods, row.arch)
        assert sizes == (row.allocatable_millicpus, row.allocatable_mib), row.name
