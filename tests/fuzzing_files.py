"""The fuzzer's readers and seeds for node groups and folders."""

import base64
import functools
import gzip
import json
import tempfile
from pathlib import Path

from tests.builders import (
    DEFAULT,
    ROOT,
    policy,
)
from tests.strategies import POOLS
from webhook.check.unrendered import pass_over_unrendered
from webhook.documents.files import File, Search
from webhook.documents.objects import read_objects
from webhook.documents.reader import read_documents
from webhook.documents.writer import as_yaml
from webhook.documents.yaml_reader import as_written
from webhook.errors import InputError
from webhook.kube import dig
from webhook.nodegroups import terraform
from webhook.nodegroups.derive import derive, differences
from webhook.nodegroups.gaps import Gaps
from webhook.nodegroups.sources import groups_in
from webhook.policy.load import parse_settings

POLICY = policy(*POOLS)


@functools.lru_cache(1024)  # most mutations leave the policy as it was
def _problem_with(written_policy):
    try:
        parse_settings(written_policy.encode(), "out")
    except InputError as error:
        return error
    return None


def read_node_groups(data):
    found = groups_in([File("fuzz", read_documents(data, "fuzz", as_written), False)], DEFAULT, Search())
    derived = derive(found.groups, DEFAULT.accelerators)
    assert _problem_with(as_yaml(derived.policy)) is None
    list(differences(derived, POLICY))


_UNREAD = ("provider_config", "provider_name", "provider_config_key", "object", "relevant_attributes", "schema_version")


def terraform_seeds(name):
    """The whole file is too large for a mutation to hit what is read, so each seed has a few resource types."""
    whole = json.loads((ROOT / "tests" / "terraform" / name).read_text())

    def reduced(value, types):
        if isinstance(value, list):
            return [reduced(it, types) for it in value if not dig(it, "address") or it.get("type", types[0]) in types]
        if isinstance(value, dict):
            return {
                key: reduced(item, types)
                for key, item in value.items()
                if item not in (None, "", [], {}, False) and key not in _UNREAD
            }
        return value

    return [
        [reduced(whole, types)]
        for types in (
            ("aws_eks_node_group", "aws_launch_template", "aws_autoscaling_group_tag"),
            ("aws_autoscaling_group", "aws_launch_template"),
            ("kubernetes_manifest", "kubectl_manifest"),
        )
    ]


def read_user_data(data):
    terraform.read_user_data(base64.b64encode(data).decode(), "fuzz", Gaps())


def read_folder(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.yaml").write_bytes(data)
        search = Search()
        pass_over_unrendered(read_objects([folder], search=search), search)


USER_DATA = [
    flags := b"bootstrap.sh --kubelet-extra-args '--node-labels=a=b,c=$D --register-with-taints=a=b:NoSchedule'",
    gzip.compress(flags, mtime=0),
    b'[settings.kubernetes]\nnode-labels = {a = "b"}\nnode-taints = {a = ["b:NoSchedule"]}',
]
