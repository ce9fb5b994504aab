"""The parts of a Pod that the decision reads, as types. They stay plain dicts, and any key may be absent or null."""

from typing import Any, TypedDict

Strings = dict[str, str]
Amounts = dict[str, Any]  # a quantity is text from the API server, and may be a number in a file


class Toleration(TypedDict, total=False):
    key: str
    operator: str
    value: str
    effect: str
    tolerationSeconds: int


class Expression(TypedDict, total=False):
    key: str
    operator: str
    values: list[str]


class NodeSelectorTerm(TypedDict, total=False):
    matchExpressions: list[Expression]
    matchFields: list[Expression]


class Resources(TypedDict, total=False):
    requests: Amounts
    limits: Amounts


class ContainerSpec(TypedDict, total=False):
    name: str
    image: str
    restartPolicy: str
    resources: Resources


class ClaimReference(TypedDict, total=False):
    resourceClaimName: str
    resourceClaimTemplateName: str
    source: "ClaimReference"  # where Kubernetes had the other two up to 1.30


class Owner(TypedDict, total=False):
    kind: str
    name: str
    controller: bool


class Metadata(TypedDict, total=False):
    name: str
    generateName: str
    namespace: str
    creationTimestamp: str
    labels: Strings
    annotations: Strings
    ownerReferences: list[Owner]


class PodSpec(TypedDict, total=False):
    containers: list[ContainerSpec]
    initContainers: list[ContainerSpec]
    nodeName: str
    nodeSelector: Strings
    affinity: dict[str, Any]
    tolerations: list[Toleration]
    resources: Resources
    overhead: Amounts
    resourceClaims: list[ClaimReference]
    runtimeClassName: str
    schedulingGates: list[Strings]
    serviceAccountName: str
    serviceAccount: str
    volumes: list[dict[str, Any]]
