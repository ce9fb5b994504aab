"""Why a pod got its verdict. The codes label a metric, and docs/decisions.md lists them."""

from enum import StrEnum


class Code(StrEnum):
    # It is exempt.
    EXCLUDED_NAMESPACE = "excluded-namespace"
    MIRROR_POD = "mirror-pod"
    DAEMONSET = "daemonset"
    NODE_HELPER = "node-helper"
    POLICY_EXEMPTION = "policy-exemption"
    ALLOWED = "allowed"
    KUEUE = "kueue"

    # What it requests.
    RESOURCE = "resource"
    ANNOTATION = "annotation"
    CLAIM = "claim"
    EFA = "efa"

    # It can't be judged.
    UNRESOLVED_CLAIM = "unresolved-claim"
    UNRESOLVED_RESOURCE = "unresolved-resource"
    UNRESOLVED_WORKLOAD = "unresolved-workload"
    UNKNOWN_NODE = "unknown-node"
    UNKNOWN_REQUESTER = "unknown-requester"
    NOT_A_POD = "not-a-pod"

    # It is aimed at accelerator nodes.
    AIMED_NODE = "aimed-node"
    AIMED_SELECTOR = "aimed-selector"
    AIMED_TOLERATION = "aimed-toleration"

    # It could drift there.
    TOLERATES_EVERYTHING = "tolerates-everything"
    TOLERATES_ACCELERATOR = "tolerates-accelerator"
    ZERO_REQUEST = "zero-request"
    UNTAINTED_POOL = "untainted-pool"
    TOO_LATE_TO_FENCE = "too-late-to-fence"

    # An annotation asks for what can't be given.
    MALFORMED_ANNOTATION = "malformed-annotation"
    CONFLICTING_REQUEST = "conflicting-request"
    UNKNOWN_CONTAINER = "unknown-container"
    AMBIGUOUS_CONTAINER = "ambiguous-container"
    EFA_UNSIZED = "efa-unsized"

    # Warnings.
    NO_POOL = "no-pool"
    NO_CPU_NODES = "no-cpu-nodes"
    TIED_TO_A_POD = "tied-to-a-pod"
    MODEL_IGNORED = "model-ignored"
    COUNT_IGNORED = "count-ignored"
    UNEQUAL_AMOUNTS = "unequal-amounts"
    HUGEPAGES_SKIPPED = "hugepages-skipped"
    TOO_MANY_TERMS = "too-many-terms"
    ANNOTATIONS_FULL = "annotations-full"
    NEAR_MISS = "near-miss"
    RETIRED_ACCELERATOR = "retired-accelerator"
    API_SERVER_REFUSES = "api-server-refuses"
