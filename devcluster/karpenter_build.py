"""Builds Karpenter with its kwok provider."""

from devcluster.go_build import Edit, GoProgram, build_or_exit

KARPENTER = GoProgram(
    name="Karpenter",
    module="sigs.k8s.io/karpenter",
    version="1.14.1",
    checksum="h1:GjqvOHLjl2+OXM0ti5VEZSQuvcitB0pETd8zdChXEtI=",
    oldest_go="1.26.6",
    package="./kwok",
    # It has flags for its metrics and health ports, but none for their address.
    edits=[Edit("pkg/operator/operator.go", 'fmt.Sprintf(":%d"', 'fmt.Sprintf("127.0.0.1:%d"', times=2)],
    manifests={"crds": ["pkg/apis/crds/*.yaml", "kwok/apis/crds/*.yaml"]},
)
VERSION, PROGRAM, karpenter_tools = KARPENTER.version, KARPENTER.command, KARPENTER.tools

if __name__ == "__main__":
    build_or_exit(KARPENTER)
