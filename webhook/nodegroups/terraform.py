"""Node groups in the output of `terraform show -json`, with their launch templates and tags."""

import base64
import gzip
import io
import re
import tomllib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from webhook.capacity.accelerators import Accelerators
from webhook.capacity.groups import Group, Scaling
from webhook.capacity.instances import EFA
from webhook.documents.reader import read_documents
from webhook.documents.values import mapping, mappings
from webhook.documents.yaml_reader import as_written
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.kube.taints import EFFECTS, Taint
from webhook.nodegroups.autoscaler import TAG, tagged, tagged_taints, with_scaling
from webhook.nodegroups.eks import NODEGROUP_LABEL, eks_taints, is_zero
from webhook.nodegroups.gaps import Gaps, Hidden, why_missing
from webhook.nodegroups.nodepools import written_nodepool_group
from webhook.nodegroups.terraform_plan import Configuration, Resource, attribute, first_block, read_resources
from webhook.text import brief

_MANIFEST_TYPES = ("kubernetes_manifest", "kubectl_manifest")

NODE_GROUP, SCALING_GROUP = "aws_eks_node_group", "aws_autoscaling_group"
_TEMPLATE, _CONFIGURATION, _GROUP_TAG = "aws_launch_template", "aws_launch_configuration", "aws_autoscaling_group_tag"
TYPES = (NODE_GROUP, SCALING_GROUP, _TEMPLATE, _CONFIGURATION, _GROUP_TAG)

_DEFAULT_TYPE = "t3.medium"  # of a managed group that names none
_MIXED = ("mixed_instances_policy", "launch_template")

_MOST_BYTES = 1 << 20
_FLAG = re.compile(r"""--(node-labels|register-with-taints)[= ]\\?["']?([^\s"'\\]*)""")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_LABEL = re.compile(r"([\w./-]+)=([\w.-]*)", re.ASCII)
_TAINT = re.compile(rf"[\w./-]+(?:=[\w.-]*)?:(?:{'|'.join(EFFECTS)})", re.ASCII)


class Registration(NamedTuple):
    labels: dict[str, str]
    taints: list[Taint]


def terraform_groups(document: Json, accelerators: Accelerators, errors: list[str]) -> Iterator[Group]:
    """A resource that can't be read adds to `errors`, and costs only itself."""
    resources = read_resources(document, (*TYPES, *_MANIFEST_TYPES))
    of_aws = AwsGroups(resources, Configuration(document))
    readers = {NODE_GROUP: of_aws.managed, SCALING_GROUP: of_aws.self_managed}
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


@dataclass
class _Launch:
    """What a launch template says of its nodes."""

    instance_type: Any = None
    registration: Registration = field(default_factory=lambda: Registration({}, []))
    efa_interfaces: int | None = None
    unseen: str = ""  # why the template couldn't be read


class AwsGroups:
    def __init__(self, resources: list[Resource], configuration: Configuration) -> None:
        self._resources, self._configuration = resources, configuration
        groups = self._of_type(NODE_GROUP, SCALING_GROUP)
        self._tags = [(self._tagged_group(each, groups), each) for each in self._of_type(_GROUP_TAG)]

    def managed(self, resource: Resource) -> Group:
        values, gaps = resource.values, Gaps()
        launch = self._launch(resource, ("launch_template",), "", gaps)
        scaling = Scaling(
            is_zero(first_block(values, "scaling_config", "min_size"), "scaling_config.min_size", gaps),
            self._separate_tags(resource, gaps),
            gaps.strings("labels", values.get("labels"), "labels"),
            eks_taints(values.get("taint"), "taint", gaps),
            # tags_all adds the provider's default tags, and is often unknown.
            _known_tags(values.get("tags_all")) | gaps.strings("tags", values.get("tags"), "tags", TAG),
        )
        types, written = values.get("instance_types"), self._configuration.expressions(resource)
        # EKS refuses types in both places, and fills in those that are in neither.
        if launch.instance_type or (types is Hidden.UNKNOWN and written and "instance_types" not in written):
            types = None
        if not types and not launch.instance_type and not launch.unseen:
            types = [_DEFAULT_TYPE]
        name = values.get("node_group_name")
        labels = scaling.eks_labels | ({NODEGROUP_LABEL: name} if isinstance(name, str) and name else {})
        group = Group(
            _name(resource, "node_group_name"),
            gaps.items("types", types, str, "instance_types") if types else _own_type(launch, gaps),
            launch.registration.labels | labels,
            taints=list(dict.fromkeys([*scaling.eks_taints, *launch.registration.taints])),
        )
        return _finished(group, scaling, launch, gaps)

    def self_managed(self, resource: Resource) -> Group:
        values, gaps = resource.values, Gaps()
        mixed = first_block(values, *_MIXED)
        if isinstance(mixed, dict):
            launch = self._launch(resource, (*_MIXED, "launch_template_specification"), "launch_template_", gaps)
        else:
            launch = self._launch(resource, ("launch_template",), "", gaps)
        tags = _tag_blocks(values.get("tag"), "tag", gaps) | _tag_blocks(values.get("tags"), "tags", gaps)
        scaling = Scaling(is_zero(values.get("min_size"), "min_size", gaps), tags | self._separate_tags(resource, gaps))
        # Where user data doesn't show them, the tags are the only word on the labels and taints.
        labels, taints = launch.registration
        group = Group(
            _name(resource, "name"),
            labels=labels or tagged(scaling.tags, "label"),
            taints=taints or tagged_taints(scaling.tags),
        )
        if launch.unseen:  # its user data may add some
            gaps.add("taints", launch.unseen)
        if overrides := dig(mixed, "override"):
            group.instance_types = _override_types(overrides, gaps)
        else:
            group.instance_types = _own_type(launch, gaps)
        return _finished(group, scaling, launch, gaps)

    def _of_type(self, *types: str) -> list[Resource]:
        return [each for each in self._resources if each.type in types]

    def _launch(self, resource: Resource, path: tuple[str, ...], prefix: str, gaps: Gaps) -> _Launch:
        block, version = first_block(resource.values, *path), None
        if resource.values.get("launch_configuration"):
            template = self._find(resource, (), {"launch_configuration": "name"}, _CONFIGURATION)
        elif block:
            template = self._find(resource, path, {f"{prefix}id": "id", f"{prefix}name": "name"}, _TEMPLATE)
            version = attribute(block, "version")
        else:
            return _Launch(efa_interfaces=0)
        if template is None:
            hidden = why_missing(attribute(block, f"{prefix}id"))
            why = hidden if hidden and not isinstance(dig(block, f"{prefix}name"), str) else "is not in this file"
            return _Launch(unseen=f"{'.'.join(path)} {why}")
        if _is_an_older_version(version, template):
            return _Launch(unseen=f"it uses an older version of {template.address} than the one in this file")
        values = template.values
        user_data = values.get("user_data_base64" if template.type == _CONFIGURATION else "user_data")
        interfaces = values.get("network_interfaces")
        kinds = [each.get("interface_type") for each in mappings(interfaces)]
        return _Launch(
            values.get("instance_type") or (Hidden.UNKNOWN if values.get("instance_requirements") else None),
            read_user_data(user_data, f"{template.address}.user_data", gaps),
            None
            if why_missing(kinds) or isinstance(interfaces, Hidden)
            else kinds.count("efa") + kinds.count("efa-only"),
        )

    def _find(self, resource: Resource, path: tuple[str, ...], keys: dict[str, str], kind: str) -> Resource | None:
        """`keys` maps an argument of the block to the attribute that it names its target by."""
        block, candidates = first_block(resource.values, *path), self._of_type(kind)
        for argument, key in keys.items():
            wanted = dig(block, argument)
            named = (each for each in candidates if each.values.get(key) == wanted)
            if isinstance(wanted, str) and wanted and (found := next(named, None)):
                return found
        sources = (self._configuration.source_of(resource, (*path, argument), candidates) for argument in keys)
        return next(filter(None, sources), None)

    def _tagged_group(self, tag: Resource, groups: list[Resource]) -> Resource | Hidden | None:
        name = tag.values.get("autoscaling_group_name")
        if isinstance(name, Hidden):
            return self._configuration.source_of(tag, ("autoscaling_group_name",), groups) or name
        path = {NODE_GROUP: ("resources", "autoscaling_groups", "name"), SCALING_GROUP: ("name",)}
        return next((each for each in groups if first_block(each.values, *path[each.type]) == name), None)

    def _separate_tags(self, group: Resource, gaps: Gaps) -> dict[str, str]:
        tags: dict[str, str] = {}
        for target, each in self._tags:
            if target is group:
                tags |= _tag_blocks(each.values.get("tag"), f"{each.address}.tag", gaps)
            elif isinstance(target, Hidden) and _tag_blocks(each.values.get("tag"), "tag", Gaps()):
                gaps.lacks("tags", target, f"the group of {each.address.partition('[')[0]}")
        return tags


def _name(resource: Resource, key: str) -> str:
    """A prefix comes first, so that a pool has the same name before and after apply."""
    names = (resource.values.get(f"{key}_prefix"), resource.values.get(key))
    given = next((it for it in names if isinstance(it, str) and it and not it.startswith("terraform-")), "")
    parts = (resource.module.replace("module.", ""), resource.name, resource.key)
    return given.rstrip("-") or "-".join(filter(None, parts)).replace('["', "-").replace('"]', "")


def _is_an_older_version(version: object, template: Resource) -> bool:
    """A file has a template's latest version only."""
    if isinstance(version, Hidden) or version == "$Latest":
        return False
    latest = template.values.get("latest_version")
    used = template.values.get("default_version") if version in (None, "", "$Default") else version
    if isinstance(latest, Hidden):  # a new template is at version 1, and a changed one gets a version of its own
        return isinstance(used, str | int | float) and not isinstance(template.values.get("id"), Hidden)
    numbers = {str(each).removesuffix(".0") for each in (latest, used)}
    return None not in (latest, used) and not isinstance(used, Hidden) and len(numbers) > 1


def _known_tags(tags: object) -> dict[str, str]:
    return Gaps().strings("tags", tags, "tags_all", TAG)


def _tag_blocks(blocks: Any, field: str, gaps: Gaps) -> dict[str, str]:
    tags = {}
    for position, block in enumerate(blocks if isinstance(blocks, list) else [blocks] if blocks else []):
        key = attribute(block, "key")
        if isinstance(key, Hidden):
            gaps.lacks("tags", key, f"{field}[{position}]")
        elif isinstance(key, str):
            tags[key] = block.get("value")
    return gaps.strings("tags", tags, field, TAG)


def _own_type(launch: _Launch, gaps: Gaps) -> list[str]:
    if launch.instance_type:
        return gaps.items("types", [launch.instance_type], str, "its launch template's instance_type")
    gaps.add("types", launch.unseen or "no instance type is given")
    return []


def _override_types(overrides: Any, gaps: Gaps) -> list[str]:
    types = [attribute(each, "instance_type") for each in overrides] if isinstance(overrides, list) else overrides
    if isinstance(types, list) and not all(types):
        gaps.add("types", "instance_requirements picks its instance types")
        return []
    return gaps.items("types", types, str, "override")


def _finished(group: Group, scaling: Scaling, launch: _Launch, gaps: Gaps) -> Group:
    scaling.efa = None if launch.efa_interfaces is None else launch.efa_interfaces > 0
    group.resources = {EFA: launch.efa_interfaces} if launch.efa_interfaces else {}
    group.gaps = gaps.found
    return with_scaling(group, scaling)


def read_user_data(encoded: object, field: str, gaps: Gaps) -> Registration:
    if isinstance(encoded, Hidden):
        gaps.lacks("labels", encoded, field)
        gaps.lacks("taints", encoded, field)
    text = _decoded(encoded) if isinstance(encoded, str) else ""
    labels, taints = _bottlerocket_settings(text) or _kubelet_flags(text)
    if not all(map(_LABEL.fullmatch, labels)):
        gaps.add("labels", f"{field} works out a label at boot")
    if not all(map(_TAINT.fullmatch, taints)):
        gaps.add("taints", f"{field} works out a taint at boot")
    return Registration(
        {match[1]: match[2] for match in map(_LABEL.fullmatch, labels) if match},
        [Taint.parse(taint) for taint in taints if _TAINT.fullmatch(taint)],
    )


def _decoded(encoded: str) -> str:
    try:
        data = base64.b64decode(encoded)
        if data.startswith(b"\x1f\x8b"):  # cloud-init takes gzip
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_BYTES)
    except (ValueError, OSError, EOFError, zlib.error):
        return ""
    return data.decode(errors="replace")


def _kubelet_flags(text: str) -> tuple[list[str], list[str]]:
    """In a call of bootstrap.sh, or in a NodeConfig."""
    found: dict[str, list[str]] = {"node-labels": [], "register-with-taints": []}
    for flag, values in _FLAG.findall(_COMMENT.sub("", text)):
        found[flag] += filter(None, values.split(","))
    return found["node-labels"], found["register-with-taints"]


def _bottlerocket_settings(text: str) -> tuple[list[str], list[str]] | None:
    try:
        settings = dig(tomllib.loads(text), "settings", "kubernetes")
    except (tomllib.TOMLDecodeError, RecursionError):
        return None
    labels, taints = mapping(dig(settings, "node-labels")), mapping(dig(settings, "node-taints"))
    return (
        [f"{key}={value}" for key, value in labels.items()],
        [f"{key}={one}" for key, value in taints.items() for one in (value if isinstance(value, list) else [value])],
    )
