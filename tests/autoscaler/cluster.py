"""A cluster that Karpenter scales and accelgate guards, and the waits that tests need on it."""

import contextlib
import itertools
import json
from typing import NamedTuple

import yaml

from devcluster.karpenter import NODE_CLAIMS, NODE_POOLS, running_karpenter
from devcluster.kubelet import has_booted, is_true, running_kubelet
from devcluster.objects import clear_namespace, create_namespace, pods_in
from devcluster.plane import control_plane
from devcluster.process import wait_for
from devcluster.release import FAIL_CLOSED, NAMESPACE, installed
from tests.autoscaler.builders import name_of
from tests.builders import accelgate
from webhook.kube import dig

PENDING, DENIED = "Pending", "denied"
NODES = "/api/v1/nodes"
PATIENCE = 180  # seconds; only a failing test waits this long


class Outcome(NamedTuple):
    """What became of one Deployment."""

    pods: list
    nodes: list  # each pod's node, or None
    trouble: str  # the denial, or why Karpenter finds no node

    @property
    def types(self):
        """The instance type under each pod."""
        types = [dig(it, "metadata", "labels", "node.kubernetes.io/instance-type") or PENDING for it in self.nodes]
        return sorted(types) if self.pods else [DENIED]

    @property
    def node_names(self):
        return {name_of(node) for node in self.nodes if node}

    def __repr__(self):
        return f"{self.types} {self.trouble}".strip()


class Cluster:
    def __init__(self, plane, karpenter, kubelet, release):
        self.plane, self.karpenter, self.kubelet, self.release = plane, karpenter, kubelet, release
        self.without = create_namespace(plane, "without")
        self.guarded = create_namespace(plane, "guarded", "enforce")
        self._has_policy, self._nudges = False, itertools.count()
        release.wait_until_called(self.guarded)

    def wait_for(self, condition, what):
        return wait_for(
            lambda: self.karpenter.check_alive() and self.kubelet.check_alive() and condition(), what, PATIENCE
        )

    def items(self, path):
        return self.plane.call("GET", path)["items"]

    def nodes(self):
        return {name_of(node): node for node in self.items(NODES)}

    def add_pools(self, *pools):
        for pool in pools:
            self.plane.call("POST", NODE_POOLS, pool)
        self.wait_for(lambda: all(is_true(it, "Ready") for it in self.items(NODE_POOLS)), "the NodePools to be Ready")
        self.wait_until_in_force()

    def wait_until_in_force(self, also=lambda policy: True):
        """Until accelgate acts on the NodePools that exist. Names don't show an edit, so `also` must tell that."""
        names = {name_of(pool) for pool in self.items(NODE_POOLS)}

        def in_force(replica):
            policy = replica.http.get("/policy").raise_for_status().json()
            return set(policy["nodePools"]) == names and also(policy)

        self.wait_for(lambda: all(map(in_force, self.release.replicas)), f"NodePools {sorted(names)} to be in force")
        self.release.wait_until_in_force()

    def use_printed_policy(self):
        """What `accelgate pools` makes of the NodePools that exist now."""
        printed = accelgate("pools", "-", stdin=self.plane.tool("kubectl", "get", "nodepools", "-o", "yaml"))
        assert printed.returncode == 0, printed.stderr
        self.use_policy(yaml.safe_load(printed.stdout))

    def use_policy(self, policy):
        self._has_policy = bool(policy)
        self.release.use_policy(policy, FAIL_CLOSED)
        self.release.wait_until_called(self.guarded)
        self.wait_until_in_force()

    def offer(self, instance_types):
        """Start Karpenter anew, with this catalogue."""
        (self.plane.folder / "instance-types.json").write_text(json.dumps(instance_types))
        self.karpenter.kill()
        self.karpenter.start()
        self.karpenter.wait_until_ready()

    def run(self, namespace, *deployments):
        """Start them together. Returns their outcomes by name."""
        with self.karpenter.paused():
            for each in deployments:
                self.plane.call("POST", _deployments_in(namespace), each)
            self.wait_for(lambda: all(self._submitted(namespace, it) for it in deployments), "the scheduler")
        return self.outcomes(namespace, *deployments)

    def _submitted(self, namespace, deployment):
        seen = [pod for pod in self._pods_of(namespace, deployment) if dig(pod, "status", "conditions")]
        return len(seen) == deployment["spec"]["replicas"] or self._denial(namespace, deployment)

    def _pods_of(self, namespace, deployment):
        return [it for it in pods_in(self.plane, namespace) if it["metadata"]["labels"]["app"] == name_of(deployment)]

    def _denial(self, namespace, deployment):
        stored = self.plane.call("GET", f"{_deployments_in(namespace)}/{name_of(deployment)}")
        conditions = dig(stored, "status", "conditions") or ()
        return next((it["message"] for it in conditions if it["type"] == "ReplicaFailure"), "")

    def outcomes(self, namespace, *deployments):
        """Once each pod in the namespace runs, or Karpenter has given up on it."""
        self.wait_for(lambda: self._settled(namespace), f"the pods in {namespace} to run or be refused")
        nodes = self.nodes()
        return {name_of(it): self._outcome(namespace, it, nodes) for it in deployments}

    def _outcome(self, namespace, deployment, nodes):
        pods = self._pods_of(namespace, deployment)
        refusals = [self.karpenter.refusals(pod)[-1] for pod in pods if not pod["spec"].get("nodeName")]
        trouble = refusals[0] if refusals else self._denial(namespace, deployment)
        return Outcome(pods, [nodes.get(pod["spec"].get("nodeName")) for pod in pods], trouble)

    def _settled(self, namespace):
        return self.is_at_rest([pod for pod in pods_in(self.plane, namespace) if pod["status"]["phase"] != "Running"])

    def is_at_rest(self, waiting):
        """Whether no node is on its way, and Karpenter has given up on these pods."""
        claims = self._launched()
        if claims is None:
            return False
        # A refusal counts only with no node on its way. The first may come from a try that began before that.
        return not waiting or all(self._refused_anew(waiting) and self._launched() == claims for _ in range(2))

    def _launched(self):
        """The NodeClaims' names, or None while a node is on its way."""
        claims, nodes = self.items(NODE_CLAIMS), self.items(NODES)
        up = {it["spec"].get("providerID") for it in nodes if has_booted(it) and _is_registered(it)}
        return set(map(name_of, claims)) if all(dig(it, "status", "providerID") in up for it in claims) else None

    def _refused_anew(self, pods):
        """Have Karpenter try these pods now: by itself it does so every ten seconds."""
        if any(pod["spec"].get("nodeName") for pod in pods):
            return False
        before = [len(self.karpenter.refusals(pod)) for pod in pods]
        for pod in pods:
            self.plane.call("PATCH", _path_of(pod), {"metadata": {"annotations": {"try": str(next(self._nudges))}}})

        def refused():
            return all(len(self.karpenter.refusals(pod)) > count for pod, count in zip(pods, before, strict=True))

        def moving():
            return self._launched() is None or any(
                self.plane.call("GET", _path_of(pod))["spec"].get("nodeName") for pod in pods
            )

        self.wait_for(lambda: refused() or moving(), f"Karpenter to try {[name_of(pod) for pod in pods]}")
        return not moving()

    def compare(self, *deployments):
        """Their outcomes without accelgate and with it, each from zero nodes."""
        without = self.run(self.without, *deployments)
        self.remove_pods_and_nodes()
        return without, self.run(self.guarded, *deployments)

    def stop(self, namespace, deployment):
        self.plane.call("DELETE", f"{_deployments_in(namespace)}/{name_of(deployment)}")
        self.wait_for(lambda: not self._pods_of(namespace, deployment), f"the pods of {name_of(deployment)} to go")

    def scale_down(self):
        """Wait until Karpenter has removed every empty node. Returns those that are left."""

        def only_used_nodes():
            return self.nodes().keys() <= {pod["spec"].get("nodeName") for pod in self.items("/api/v1/pods")}

        self.wait_for(only_used_nodes, "Karpenter to remove the empty nodes")
        return self.nodes()

    def remove_pods_and_nodes(self):
        """At once: Karpenter would take half a minute."""
        with self.karpenter.paused():
            self.wait_for(self._remove_all, "the pods and nodes to go")
        self.wait_for(lambda: self._remove_all() and not self.karpenter.known_nodes(), "Karpenter to forget its nodes")
        self.wait_until_in_force()

    def _remove_all(self):
        """Returns whether there was nothing to remove."""
        for namespace in (self.without, self.guarded):
            clear_namespace(self.plane, namespace)
        found = [f"{path}/{name_of(it)}" for path in (NODE_CLAIMS, NODES) for it in self.items(path)]
        for path in found:
            self.plane.http.delete(path)
            self.plane.http.patch(
                path, json={"metadata": {"finalizers": None}}, headers={"Content-Type": "application/merge-patch+json"}
            )
        return not found

    def reset(self):
        self.plane.call("DELETE", NODE_POOLS)
        self.remove_pods_and_nodes()
        if self._has_policy:
            self.use_policy({})


def _deployments_in(namespace):
    return f"/apis/apps/v1/namespaces/{namespace}/deployments"


def _path_of(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name_of(pod)}"


def _is_registered(node):
    return dig(node, "metadata", "labels", "karpenter.sh/registered") == "true"


def _allow_no_pods(plane, namespace):
    quotas = f"/api/v1/namespaces/{namespace}/resourcequotas"
    plane.call("POST", quotas, {"metadata": {"name": "no-pods"}, "spec": {"hard": {"pods": "0"}}})
    wait_for(lambda: dig(plane.call("GET", f"{quotas}/no-pods"), "status", "hard"), "the quota")


@contextlib.contextmanager
def autoscaled_cluster(*api_flags):
    with control_plane(*api_flags) as plane, running_karpenter(plane) as karpenter, running_kubelet(plane) as kubelet:
        plane.start_controllers()
        # The replica runs as a local process. Karpenter would launch nodes for the chart's pods.
        _allow_no_pods(plane, create_namespace(plane, NAMESPACE))
        # Fails closed, so that a call that doesn't arrive can't pass for a pod that was left alone.
        with installed(plane, FAIL_CLOSED) as release:
            yield Cluster(plane, karpenter, kubelet, release)
