"""A real Prometheus with made-up history, in the shapes that dcgm-exporter and neuron-monitor document."""

import contextlib
import subprocess
from collections import defaultdict

import httpx

from devcluster.process import Process, free_port, wait_for

ENGINE, UTIL = "DCGM_FI_PROF_GR_ENGINE_ACTIVE", "DCGM_FI_DEV_GPU_UTIL"
ENCODER, DECODER = "DCGM_FI_DEV_ENC_UTIL", "DCGM_FI_DEV_DEC_UTIL"
MINUTES_AGO = [half / 2 for half in range(260, -21, -1)]  # they go on for ten minutes, while a test runs


def quiet(_minutes_ago):
    return 0


def gpu_series(namespace, pod, gpu=0, renamed=False, metrics=None, **labels):
    """A metric is a function of the minutes ago, which gives None where there is no sample."""
    holder = {"namespace": namespace, "pod": pod, "container": "main"}
    if renamed:  # under Prometheus Operator
        holder = {f"exported_{name}": value for name, value in holder.items()}
        holder |= {"namespace": "gpu-operator", "pod": f"dcgm-exporter-{pod}", "hostname": pod}
    labels = {"gpu": gpu, "UUID": f"GPU-{pod}-{gpu}", "modelName": "NVIDIA A10G", **holder, **labels}
    metrics = dict.fromkeys((ENGINE, UTIL, ENCODER, DECODER), quiet) | (metrics or {})
    return [(name, labels, value) for name, value in metrics.items() if value]


def _open_metrics(series, now):
    lines = defaultdict(list)
    for name, labels, value in series:
        written = ",".join(f'{key}="{text}"' for key, text in labels.items())
        samples = ((value(ago), int(now - 60 * ago)) for ago in MINUTES_AGO)
        lines[name] += (f"{name}{{{written}}} {sample} {at}\n" for sample, at in samples if sample is not None)
    return "".join(line for family in lines.values() for line in family) + "# EOF\n"


@contextlib.contextmanager
def backfilled_prometheus(programs, folder, series, now):
    """Gives its URL."""
    (folder / "series").write_text(_open_metrics(series, now))
    (folder / "config").write_text("{}")
    backfill = [programs / "promtool", "tsdb", "create-blocks-from", "openmetrics", folder / "series", folder / "data"]
    subprocess.run(backfill, check=True, capture_output=True)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready", trust_env=False).is_success

    with Process([programs / "prometheus", *flags], folder / "prometheus.log") as process:
        wait_for(lambda: process.check_alive() and is_ready(), "Prometheus")
        yield f"http://{address}"
