"""KServe and Spark, whose operators assemble a pod from parts."""

from collections.abc import Iterator

from webhook.kube import Json, dig
from webhook.manifests.template import SCHEDULING_FIELDS, Template, mapping, mappings, merged_metadata, pick
from webhook.text import quoted

SPARK_KINDS = ("SparkApplication", "ScheduledSparkApplication")

_POD_FIELDS = (*SCHEDULING_FIELDS, "nodeName", "serviceAccountName", "initContainers", "resourceClaims")
_MODEL_FIELDS = frozenset({"storageUri", "storage", "modelFormat", "resources", "runtime", "runtimeVersion", "image"})
_MODEL_CONTAINER = "kserve-container"


def kserve_templates(raw: Json) -> Iterator[Template]:
    for path in ("predictor", "predictor.workerSpec", "transformer", "explainer"):
        if part := mapping(dig(raw, "spec", *path.split("."))):
            pod = _kserve_pod(raw, part, f"spec.{path}")
            if path.startswith("predictor") and isinstance(dig(raw, "spec", "predictor", "workerSpec"), dict):
                pod.gets_devices = "KServe works out its GPUs from workerSpec and the ServingRuntime"
            yield pod


def _kserve_pod(raw: Json, part: Json, path: str) -> Template:
    # The model's container is under `model`, or under the name of its framework.
    others = (value for key, value in part.items() if key not in ("workerSpec", "logger", "labels", "annotations"))
    model = next((value for value in others if _MODEL_FIELDS & mapping(value).keys()), None)
    own = mappings(part.get("containers"))
    if model is None and not own:
        return Template(path, unknown="its containers come from a ServingRuntime; check that")
    main = [] if model is None else [{"name": _MODEL_CONTAINER, **pick(model, "image", "resources")}]
    runtime = dig(model, "runtime")
    return Template(
        path,
        merged_metadata(raw.get("metadata"), part),
        pick(part, *_POD_FIELDS) | {"containers": main + own},
        doubt=f"the ServingRuntime {quoted(runtime)} may request a device for it" if runtime else "",
        spec_home=part,
        metadata_home=part,
        annotations_inline=True,
        container_homes={} if model is None else {_MODEL_CONTAINER: model},
    )


def spark_doubt(spec: object) -> str:
    """For a Pod that is only the template from which Spark builds its pods."""
    names = [each.get("name") for each in mappings(dig(spec, "containers"))]
    if "spark-kubernetes-driver" in names or "spark-kubernetes-executor" in names:
        return "it looks like a Spark pod template, and Spark adds the devices that its settings ask for"
    return ""


def spark_templates(raw: Json) -> Iterator[Template]:
    path = "spec" if raw["kind"] == "SparkApplication" else "spec.template"
    application = mapping(dig(raw, *path.split(".")))
    for role in ("driver", "executor"):
        part, conf = mapping(application.get(role)), mapping(application.get("sparkConf"))
        if "template" in part or f"spark.kubernetes.{role}.podTemplateFile" in conf:
            yield Template(f"{path}.{role}", unknown="Spark merges its pod template with other settings at run time")
            continue
        name, amount = dig(part, "gpu", "name"), dig(part, "gpu", "quantity")
        if not name and (vendor := conf.get(f"spark.{role}.resource.gpu.vendor")):
            name, amount = f"{vendor}/gpu", conf.get(f"spark.{role}.resource.gpu.amount")
        main = {"name": f"spark-kubernetes-{role}", "resources": {"limits": {str(name): amount} if name else {}}}
        spec = pick(application, "nodeSelector") | pick(part, *_POD_FIELDS, "serviceAccount")
        prefixes = ("spark.kubernetes.node.selector.", f"spark.kubernetes.{role}.node.selector.")
        selected = {key.removeprefix(it): value for it in prefixes for key, value in conf.items() if key.startswith(it)}
        if selected:
            spec["nodeSelector"] = selected | mapping(spec.get("nodeSelector"))
        spec["containers"] = [main, *mappings(part.get("sidecars"))]
        yield Template(
            f"{path}.{role}", merged_metadata(part), spec, spec_home=part, metadata_home=part, annotations_inline=True
        )
