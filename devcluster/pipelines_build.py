"""Builds the controllers of Argo Workflows and Kueue."""

from devcluster.go_build import Edit, GoProgram, build_or_exit

ARGO = GoProgram(
    name="Argo",
    module="github.com/argoproj/argo-workflows/v4",
    version="4.0.5",
    checksum="h1:/1lru5oXUd+k6KEDUps6rLX5OKfi1jTfabgXTly/VFU=",
    oldest_go="1.25.7",
    package="./cmd/workflow-controller",
    # Its health check and its metrics listen on every address.
    edits=[
        Edit("cmd/workflow-controller/main.go", '":6060"', '"127.0.0.1:0"'),
        Edit("util/telemetry/exporter_prometheus.go", 'Addr: fmt.Sprintf(":%v"', 'Addr: fmt.Sprintf("127.0.0.1:%v"'),
    ],
    manifests={"crds": ["manifests/base/crds/minimal/argoproj.io_*.yaml"]},
)
KUEUE = GoProgram(
    name="Kueue",
    module="sigs.k8s.io/kueue",
    version="0.17.8",
    checksum="h1:2plH0epVaDAFAAIUZnyr56lEJcB9qKEXXpuzVe0BIRE=",
    oldest_go="1.25.0",
    package="./cmd/kueue",
    # It doesn't start without a certificate in this folder.
    edits=[Edit("cmd/kueue/main.go", '"/etc/kueue/metrics/certs"', "cfg.Webhook.CertDir")],
    manifests={
        "crds": ["config/components/crd/bases/*.yaml"],
        "webhooks": ["config/components/webhook/manifests.yaml"],
    },
)

if __name__ == "__main__":
    build_or_exit(ARGO, KUEUE)
