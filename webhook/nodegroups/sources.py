"""From files of any kind that describes node groups to Groups."""

from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from webhook.capacity.groups import Group, accelerator_groups
from webhook.documents.files import SUFFIXES, File, Search, Skip
from webhook.documents.objects import Object, objects_in
from webhook.documents.reader import Document
from webhook.documents.yaml_reader import as_written
from webhook.errors import InputError
from webhook.kube import dig
from webhook.kube.schema import SNAPSHOT_KINDS
from webhook.kube.snapshot import Node
from webhook.nodegroups.eks import described_group, eksctl_groups
from webhook.nodegroups.nodepools import written_nodepool_group
from webhook.nodegroups.terraform import terraform_groups
from webhook.nodegroups.terraform_plan import is_terraform
from webhook.policy.model import Policy
from webhook.text import listed

_TERRAFORM_SOURCE = (".tf", ".tofu", ".tf.json", ".tfvars", ".hcl")
_SAVED_PLAN = b"PK\x03\x04"


class Found(NamedTuple):
    groups: list[Group]
    warnings: list[str]
    errors: list[str]


def read_groups(names: list[str], policy: Policy, search: Search) -> Found:
    """`policy` says which accelerators there are."""
    errors, readable, warnings = list[str](), [], []
    for name in names:
        if not (advice := _unreadable_terraform(name, search)):
            readable.append(name)
        elif _is_folder(name) and search.files_under(Path(name), SUFFIXES):
            readable.append(name)
            warnings.append(f"{name}: {advice}")
        else:
            errors.append(f"{name}: {advice}")
    found = groups_in(list(search.read(readable, as_written, errors)), policy, search)
    warnings += [*found.warnings, *filter(None, [search.summary])]
    return Found(found.groups, warnings, errors + found.errors)


def groups_in(files: list[File], policy: Policy, search: Search) -> Found:
    found, objects = Found([], [], []), list[Object]()
    for file in files:
        before = len(objects), len(found.groups), len(found.errors)
        for document in file.documents:
            faults: list[str] = []
            try:
                if (groups := _groups_outside_kubernetes(document.value, file, policy, faults)) is None:
                    inputs = objects_in([document], strict=not file.in_folder)
                    objects += inputs.objects
                    found.errors.extend(inputs.errors)
                else:
                    found.groups.extend(_placed(groups, document))
            except InputError as error:
                faults.append(str(error))
            found.errors.extend(f"{document.place}: {fault}" for fault in faults)
        if file.in_folder and before == (len(objects), len(found.groups), len(found.errors)):
            search.passed_over[file.name] = Skip.NO_MANIFEST
    found.groups.extend(_groups_of_objects(objects, policy, found))
    return found


def _groups_outside_kubernetes(value: Any, file: File, policy: Policy, faults: list[str]) -> list[Group] | None:
    if is_terraform(value):
        return list(terraform_groups(value, policy.accelerators, faults))
    if dig(value, "lineage") and not file.in_folder:
        raise InputError(f"this is Terraform's own state file; run: {_show(file.name)}")
    if dig(value, "@module") and dig(value, "type") == "version":
        raise InputError(f"this is a log of Terraform's, not a plan; run: {_plan_and_show('.')}")
    described = [dig(each, "nodegroup") or each for each in (value if isinstance(value, list) else [value])]
    if described and all(dig(each, "nodegroupName") for each in described):
        return list(map(described_group, described))
    if dig(value, "nodegroup") and not file.in_folder:
        raise InputError("nodegroup.nodegroupName is missing; give the whole output of `aws eks describe-nodegroup`")
    if dig(value, "nodegroups") and not file.in_folder:
        raise InputError("this lists names only; give the output of `aws eks describe-nodegroup` for each")
    return None


def _groups_of_objects(objects: list[Object], policy: Policy, found: Found) -> Iterator[Group]:
    nodes, others = [], []
    for each in objects:
        try:
            if each.kind == "ClusterConfig":
                yield from _placed(list(eksctl_groups(each.raw)), each)
            elif each.kind == "NodePool":
                yield from _placed([written_nodepool_group(each.raw, policy.accelerators)], each)
            elif each.kind == "Node":
                each.conform(SNAPSHOT_KINDS["Node"])
                nodes.append(Node.of(each.raw))
            elif not each.kind.endswith("NodeClass"):
                others.append(each.kind)
        except InputError as error:
            found.errors.append(str(error if str(error).startswith(each.source) else each.error(error)))
    if others:
        found.warnings.append(f"passed over {listed(others)}: such objects describe no node group")
    for node in nodes:
        if not policy.accelerator_of(node):
            yield Group(node.name, labels=node.labels, taints=list(node.lasting_taints), cpu_only=True)
    yield from accelerator_groups(nodes, *policy.declared)


def _placed(groups: list[Group], origin: Document | Object) -> list[Group]:
    for group in groups:
        group.place = f"{origin.source}:{origin.line}"
    return groups


def _is_folder(name: str) -> bool:
    try:
        return name != "-" and Path(name).is_dir()
    except OSError:  # reading it will say what is wrong
        return False


def _unreadable_terraform(name: str, search: Search) -> str:
    """The command that turns it into what we can read."""
    source = "Terraform source has its values only once it is planned; run: "
    if _is_folder(name):
        sources = search.files_under(Path(name), _TERRAFORM_SOURCE[:2])
        top = min(sources, key=lambda path: len(Path(path).parts), default="")
        return source + _plan_and_show(str(Path(top).parent)) if top else ""
    if name.endswith(_TERRAFORM_SOURCE):
        return source + _plan_and_show(str(Path(name).parent))
    try:
        if name != "-" and Path(name).is_file():  # a pipe can be read only once
            with Path(name).open("rb") as file:
                if file.read(len(_SAVED_PLAN)) == _SAVED_PLAN:
                    return f"this is an archive, as a saved plan is; run: {_show(name)}"
    except OSError:
        pass
    return ""


def _show(name: str) -> str:
    return f"terraform show -json {quote(str(Path(name).absolute()) if name != '-' else 'FILE')} | accelgate pools -"


def _plan_and_show(folder: str) -> str:
    terraform = "terraform" if folder == "." else f"terraform -chdir={quote(folder)}"
    return f"{terraform} plan -out=tfplan && {terraform} show -json tfplan | accelgate pools -"
