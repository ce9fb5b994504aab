"""Every node group in a plan or a state."""

from collections.abc import Iterator
from typing import Any

from webhook.discovery.group import Group
from webhook.documents.reader import read_documents
from webhook.documents.scalars import as_written
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.nodegroups.gaps import Hidden
from webhook.nodegroups.nodepools import written_nodepool_group
from webhook.nodegroups.terraform import aws
from webhook.nodegroups.terraform.references import Configuration
from webhook.nodegroups.terraform.resources import Resource, read_resources
from webhook.policy.accelerators import Accelerators
from webhook.text import brief

_MANIFEST_TYPES = ("kubernetes_manifest", "kubectl_manifest")


def terraform_groups(document: Json, accelerators: Accelerators, errors: list[str]) -> Iterator[Group]:
    """A resource that can't be read adds to `errors`, and costs only itself."""
    resources = read_resources(document, (*aws.TYPES, *_MANIFEST_TYPES))
    of_aws = aws.AwsGroups(resources, Configuration(document))
    readers = {aws.NODE_GROUP: of_aws.managed, aws.SCALING_GROUP: of_aws.self_managed}
    for each in resources:
        try:
            if each.is_data:
                continue
            if each.type in readers:
                yield readers[each.type](each)
            elif each.type in _MANIFEST_TYPES:
                yield from _nodepool(each, accelerators)
        except InputError as error:
            errors.append(f"{brief(each.address, 200)}: {error}")


def _nodepool(resource: Resource, accelerators: Accelerators) -> Iterator[Group]:
    manifest = _manifest(resource)
    if isinstance(manifest, Hidden):
        if resource.values.get("kind") in (None, "NodePool", *Hidden):
            yield Group(resource.address, gaps={"types": [f"it may be a NodePool, but its manifest {manifest.value}"]})
    elif dig(manifest, "kind") == "NodePool" and "karpenter" in str(manifest.get("apiVersion")):
        yield written_nodepool_group(manifest, accelerators)


def _manifest(resource: Resource) -> Any:
    if resource.type == "kubernetes_manifest":
        return resource.values.get("manifest")
    # The provider marks every yaml_body sensitive. This copy is the one that it shows in a plan.
    text = resource.values.get("yaml_body_parsed")
    if not isinstance(text, str) or "NodePool" not in text:
        return text
    try:
        return next((each.value for each in read_documents(text.encode(), "yaml_body", as_written)), None)
    except InputError:  # whose message could quote the text
        raise InputError("yaml_body is not valid YAML; correct it") from None
