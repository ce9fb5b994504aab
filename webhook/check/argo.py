"""Argo Workflows, whose templates have one `container` and inherit scheduling from their caller or workflow."""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from webhook.check.submit import clone
from webhook.check.template import SCHEDULING_FIELDS, Template, mapping, mappings, merged_metadata, pick
from webhook.documents.reader import read_documents
from webhook.errors import InputError
from webhook.kube import Json, dig
from webhook.text import brief, quoted

KINDS = ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow")

_INHERITED = (*SCHEDULING_FIELDS, "serviceAccountName", "resourceClaims")
_PARAMETER = re.compile(r"\{\{\s*workflow\.parameters\.([\w-]+)\s*\}\}")
_LONGEST_PARAMETER = 256


def argo_templates(raw: Json) -> Iterator[Template]:
    path = "spec.workflowSpec" if raw["kind"] == "CronWorkflow" else "spec"
    workflow = mapping(dig(raw, *path.split(".")))
    if name := dig(workflow, "workflowTemplateRef", "name"):
        yield Template(path, unknown=f"its steps are in the WorkflowTemplate {quoted(name)}; check that")
    parameters = {
        str(each.get("name")): str(each["value"])
        for each in mappings(dig(workflow, "arguments", "parameters"))
        if "value" in each and len(str(each["value"])) <= _LONGEST_PARAMETER
    }
    steps, callers = mappings(workflow.get("templates")), dict[str, dict[int, Json]]()
    for caller in steps:
        for call in _calls(caller):
            callers.setdefault(str(call.get("template")), {})[id(caller)] = caller
    for position, step in enumerate(steps):
        name = str(step.get("name"))
        own = list(callers.get(name, {}).values())
        run_directly = not own or name in (workflow.get("entrypoint"), workflow.get("onExit"))
        own = [{}, *own] if run_directly else own
        yield from _pods_of(step, f"{path}.templates[{position}]", own, workflow, parameters)


def _calls(step: Json) -> list[Json]:
    groups = step["steps"] if isinstance(step.get("steps"), list) else []
    return [*mappings(dig(step, "dag", "tasks")), *(call for group in groups for call in mappings(group))]


def _pods_of(
    step: Json, path: str, callers: list[Json], workflow: Json, parameters: dict[str, str]
) -> Iterator[Template]:
    """`callers` are the DAG and steps templates that run it. An empty one stands for the workflow itself."""
    if any(key in step for key in ("container", "script", "containerSet", "resource", "data")):
        # Only the nearest caller counts, and only for what the step doesn't set itself.
        open_fields = [key for key in SCHEDULING_FIELDS if not step.get(key)]
        distinct = {orjson.dumps(pick(caller, *open_fields)): caller for caller in callers}
        for caller in distinct.values():
            where = f"{path} in {brief(caller.get('name') or 'the workflow')}" if len(distinct) > 1 else path
            own = step if len(distinct) == 1 else clone(step)  # one step can't hold the changes of several pods
            yield _pod(own, where, pick(caller, *open_fields), workflow, parameters)
    if "containers" in str(dig(step, "resource", "manifest")):
        yield Template(f"{path}.resource.manifest", unknown="it creates a workload when it runs; check that manifest")
    for call in _calls(step):
        where = f"{path}.{call.get('name')}"
        if name := dig(call, "templateRef", "name"):
            yield Template(where, unknown=f"its pod is in the WorkflowTemplate {quoted(name)}; check that")
        yield from _pods_of(mapping(call.get("inline")), where, [step], workflow, parameters)


def _pod(step: Json, path: str, from_caller: Json, workflow: Json, parameters: dict[str, str]) -> Template:
    defaults = mapping(workflow.get("templateDefaults"))
    key = "script" if "script" in step else "container"
    own = mapping(step.get(key))
    in_set = mappings(dig(step, "containerSet", "containers"))
    main = in_set or [_merge(mapping(defaults.get(key)), own) | {"name": "main"}]
    spec = pick(workflow, *_INHERITED) | from_caller | pick(defaults, *_INHERITED) | pick(step, *_INHERITED)
    spec["initContainers"] = [{"name": "init"}, *mappings(step.get("initContainers"))]
    spec["containers"] = [{"name": "wait"}, *main, *mappings(step.get("sidecars"))]
    default_container = {"annotations": {"kubectl.kubernetes.io/default-container": main[0].get("name")}}
    metadata = merged_metadata(
        default_container, workflow.get("podMetadata"), defaults.get("metadata"), step.get("metadata")
    )
    try:
        for text in (workflow.get("podSpecPatch"), step.get("podSpecPatch") or defaults.get("podSpecPatch")):
            for document in read_documents(_filled(str(text or ""), parameters).encode(), "podSpecPatch", bounded=True):
                if not isinstance(document.value, dict):
                    raise InputError("podSpecPatch is no mapping")
                spec = _merge(spec, document.value)
    except InputError:
        return Template(path, unknown="its podSpecPatch can't be read until the workflow runs")
    spec = _fill(spec, parameters)
    if _depends_on_run_time(spec):
        return Template(path, unknown="its devices or nodes depend on a parameter that is set when the workflow runs")
    homes = {str(each.get("name")): each for each in [*in_set, *mappings(step.get("sidecars"))]} | {"main": own}
    return Template(path, _fill(metadata, parameters), spec, spec_home=step, metadata_home=step, container_homes=homes)


def _filled(text: str, parameters: dict[str, str]) -> str:
    return _PARAMETER.sub(lambda match: parameters.get(match[1], match[0]), text)


def _fill(value: Any, parameters: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _fill(item, parameters) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill(item, parameters) for item in value]
    return _filled(value, parameters) if isinstance(value, str) else value


def _depends_on_run_time(spec: Json) -> bool:
    """Also drops amounts of cpu and memory that do, since they decide nothing here."""
    deciding: list[Any] = [pick(spec, *SCHEDULING_FIELDS, "nodeName", "resourceClaims")]
    for container in [*mappings(spec.get("initContainers")), *mappings(spec.get("containers"))]:
        for amounts in map(mapping, mapping(container.get("resources")).values()):
            for name in [name for name, amount in amounts.items() if "/" not in name and "{{" in name + str(amount)]:
                if "{{" in name:
                    return True
                del amounts[name]
            deciding.append(amounts)
    return b"{{" in orjson.dumps(deciding)


def _merge(base: Json, patch: Json) -> Json:
    """A strategic merge, as far as scheduling needs one: mappings by key, containers and claims by name."""
    merged = dict(base)
    for key, value in patch.items():
        if isinstance(value, dict):
            merged[key] = _merge(mapping(base.get(key)), value)
        elif key in ("containers", "initContainers", "resourceClaims"):
            by_name = {str(each.get("name")): each for each in mappings(base.get(key))}
            for each in mappings(value):
                by_name[str(each.get("name"))] = _merge(by_name.get(str(each.get("name")), {}), each)
            merged[key] = list(by_name.values())
        else:
            merged[key] = value
    return merged
