"""What is asked of the API server just before an eviction. Each returns why not to go on, or nothing."""

from urllib.parse import quote

from webhook.cluster.client import Cluster
from webhook.kube import Json, dig
from webhook.monitor.conditions import CONTROLLER_PATHS, lacks_a_home
from webhook.scan.facts import AcceleratorNode, Facts
from webhook.scan.homes import Homes
from webhook.scan.kinds import POD_KIND
from webhook.scan.workloads import Constraints, ScannedPod
from webhook.text import brief
from webhook.verify.probe import probe


def controller_of(cluster: Cluster, pod: ScannedPod) -> Json | None:
    """An ownerReference can say anything, so the object must exist and have that UID."""
    if not (path := CONTROLLER_PATHS.get(pod.owner.get("kind", ""))) or not pod.owner.get("name"):
        return None
    found = cluster.get(path.format(pod.namespace, quote(pod.owner["name"], safe="")))
    return found if found and dig(found, "metadata", "uid") == dig(pod.owner, "uid") else None


def webhook_is_silent(cluster: Cluster, namespace: str) -> str:
    answer = probe(cluster, namespace)
    if answer.modes == {"mutate": "enforce", "validate": "enforce"}:
        return ""
    refusal = f": {brief(answer.refusal, 200)}" if answer.refusal else ""
    return f"the webhook did not answer in mode enforce in namespace {namespace}{refusal}"


def replacement_fails(
    cluster: Cluster, pod: ScannedPod, each: AcceleratorNode, facts: Facts, homes: Homes, was_evicted_from: bool
) -> str:
    """Sends the controller's template as a dry run. It may differ from the pod, and other admission may refuse it."""
    controller = controller_of(cluster, pod)
    if not controller or dig(controller, "metadata", "deletionTimestamp") or not dig(controller, "spec", "replicas"):
        return "its controller is gone, or wants no pods"
    if was_evicted_from and (dig(controller, "status", "readyReplicas") or 0) < controller["spec"]["replicas"]:
        return "its pods are not all Ready since the last eviction"
    if dig(controller, "spec", "volumeClaimTemplates"):
        return "its volume may leave its replacement nowhere to run"
    template = controller["spec"]["template"]
    metadata = {key: dig(template, "metadata", key) or {} for key in ("labels", "annotations")}
    body = {"metadata": metadata | {"generateName": f"{controller['metadata']['name']}-"}, "spec": template["spec"]}
    answer = cluster.send("POST", f"/api/v1/namespaces/{pod.namespace}/pods", body, dryRun="All")
    if answer.status >= 400:
        return f"its replacement would be denied: {brief(answer.body.get('message'), 300)}"
    new = _scanned(answer.body, facts)
    if new.summary.node or new.running.uses_device or Constraints.of(new.spec).can_run_on(each.node):
        return "its replacement would not be kept off accelerator nodes"
    siblings = (it for it in each.strays if (it.namespace, it.owner) == (pod.namespace, pod.owner))
    return next(filter(None, (lacks_a_home(new.running, new.summary.spec.requests, homes) for _ in siblings)), "")


def pods_now_on(cluster: Cluster, node: str) -> dict[str, Json]:
    return {POD_KIND.key(raw): raw for raw in cluster.items("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")}


def node_has_changed(each: AcceleratorNode, pods_now: dict[str, Json], facts: Facts) -> str:
    pods = [_scanned(raw, facts) for raw in pods_now.values()]
    if any(pod.running.uses_device and not pod.summary.trouble.ended for pod in pods):
        return "a pod that uses a device has just arrived"
    active = [pod for pod in pods if pod.summary.is_active]
    if set(map(_identity, active)) != set(map(_identity, each.pods)):
        return "its pods have just changed"
    return ""


def _scanned(raw: Json, facts: Facts) -> ScannedPod:
    return ScannedPod(POD_KIND.key(raw), POD_KIND.summarise(raw), facts.reader)


def _identity(pod: ScannedPod) -> object:
    return pod.summary.uid, pod.summary.metadata, pod.summary.spec.packed
