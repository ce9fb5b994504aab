"""What two idle replicas ask of the API server, by its audit log, and how soon they repair a registration."""

import json
import time
from collections import Counter
from pathlib import Path

from benchmarks.common import print_table
from devcluster.plane import Plane, control_plane
from devcluster.process import wait_for
from devcluster.release import NAME, NAMESPACE, installed
from webhook.registration.objects import registration_paths

# All watches are renewed together every 90 seconds, so the count must span a whole number of those rounds.
SETTLE_SECONDS, MINUTES = 50, 4.5

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "users": [f"system:serviceaccount:{NAMESPACE}:{NAME}"]}],
}


def _seconds_to_repair(plane: Plane, field: str) -> float:
    path, started = registration_paths(NAME)[0], time.monotonic()
    before = plane.call("GET", path)["webhooks"]
    plane.call("PATCH", path, [{"op": "remove", "path": f"/webhooks/0/{field}"}])
    wait_for(lambda: plane.call("GET", path)["webhooks"] == before, "the repair")
    return time.monotonic() - started


def run(folder: Path) -> None:
    audit_policy, audit_log = folder / "audit.json", folder / "audit.log"
    audit_policy.write_text(json.dumps(_AUDIT_POLICY))
    flags = f"--audit-policy-file={audit_policy}", f"--audit-log-path={audit_log}"
    with control_plane(*flags) as plane, installed(plane, {}, replicas=2):
        time.sleep(SETTLE_SECONDS)
        earlier = len(audit_log.read_text().splitlines())
        time.sleep(60 * MINUTES)
        verbs = Counter(json.loads(line)["verb"] for line in audit_log.read_text().splitlines()[earlier:])
        repair = max(_seconds_to_repair(plane, field) for field in ["matchConditions", "clientConfig/caBundle"] * 3)
    rows = [
        ["requests a minute", f"{verbs.total() / MINUTES:.0f}"],
        *([f"of those, `{verb}`", f"{count / MINUTES:.0f}"] for verb, count in verbs.most_common()),
        ["slowest of 6 repairs of a registration", f"{repair:.1f} s"],
    ]
    print_table("Two replicas at rest", ["what", "figure"], rows)
