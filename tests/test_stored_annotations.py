"""Running pods carry accelgate.io/applied and accelgate.io/taken-out, so their format is spelled out here.

An earlier release may have written a fence that this one would not write. This one must still be able to lift it.
"""

from tests.builders import GPU, GPU_TOLERATION, judge, need, pod, policy, pool, required

APPLIED, TAKEN_OUT = "accelgate.io/applied", "accelgate.io/taken-out"
POOL = pool("gpu", labels={"role": "gpu"}, taints=["nvidia.com/gpu=true:NoSchedule"])
ZONE, HAS_A_GPU = need("zone", "In", "a"), need("nvidia.com/gpu.present", "Exists")

FENCE = [
    need("nvidia.com/gpu.present", "DoesNotExist"),
    need("node.kubernetes.io/instance-type", "NotIn", "g5.xlarge", "p5.48xlarge"),
]
# The keys, and the CRC-32 of "key operator value,value" for each expression, joined by semicolons.
FENCE_SIGNATURE = "nvidia.com/gpu.present,node.kubernetes.io/instance-type@2255076d"
STORED_TAKEN_OUT = (
    '{"affinity":[{"expression":{"key":"nvidia.com/gpu.present","operator":"Exists"},"position":1,"term":0}],'
    '"nodeSelector":{"role":"gpu"}}'
)


def after_gaining_a_gpu(annotations, affinity):
    """Return the result for a pod that was patched as a stray, and to which a later webhook has added a GPU."""
    raw = pod({GPU: 1}, annotations=annotations, affinity=affinity, tolerations=[GPU_TOLERATION])
    return judge(raw, policy(POOL), mode="redirect")


def test_applied_is_written_in_this_format():
    result = judge(pod({GPU: 1}), policy(POOL, steering="declared", packing=True))
    assert result.pod["metadata"]["annotations"] == {
        APPLIED: "pools=gpu; affinity=role@ec6bfc86; tolerations=nvidia.com/gpu; packed=nvidia"
    }


def test_taken_out_is_written_in_this_format():
    aimed = pod(nodeSelector={"role": "gpu"}, affinity=required([ZONE, HAS_A_GPU]))
    result = judge(aimed, policy(POOL), mode="redirect")
    assert result.pod["metadata"]["annotations"][TAKEN_OUT] == STORED_TAKEN_OUT


def test_a_stored_fence_is_lifted():
    result = after_gaining_a_gpu({APPLIED: f"fence={FENCE_SIGNATURE}"}, required([ZONE, *FENCE]))
    assert result.terms == [{"matchExpressions": [ZONE]}]


def test_a_stored_soft_fence_is_lifted():
    ours = {"weight": 100, "preference": {"matchExpressions": FENCE}}
    authors = {"weight": 5, "preference": {"matchExpressions": [ZONE]}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [authors, ours]}}
    result = after_gaining_a_gpu({APPLIED: f"soft-fence={FENCE_SIGNATURE}; rescued=true"}, affinity)
    preferences = result.pod["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert authors in preferences
    assert ours not in preferences
    assert "rescued" not in str(result.pod["metadata"])


def test_a_stored_redirection_is_undone():
    annotations = {APPLIED: f"fence={FENCE_SIGNATURE}; kept=kubernetes.io/arch@7d5cddfd", TAKEN_OUT: STORED_TAKEN_OUT}
    result = after_gaining_a_gpu(annotations, required([ZONE, *FENCE, need("kubernetes.io/arch", "In", "amd64")]))
    assert result.terms == [{"matchExpressions": [ZONE, HAS_A_GPU]}]
    assert result.pod["spec"]["nodeSelector"] == {"role": "gpu"}
