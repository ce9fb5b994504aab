"""The pods that Argo Workflows and Kueue made, kept for the tests that run without those controllers.

`make pipelines-test` fails if they make other pods now, and with RECORD=1 it writes the file anew.
"""

import json
import os
from pathlib import Path

FILE = Path(__file__).with_name("pods.json")
_OF_A_POD = ("nodeSelector", "affinity", "tolerations", "restartPolicy")


def recorded(source):
    return json.loads(FILE.read_text())[source]


def _essentials(raw):
    """What admission and the scheduler read, without the values that differ in each run."""
    metadata, spec = raw["metadata"], raw["spec"]
    labels = {key: value for key, value in metadata["labels"].items() if not key.endswith(("uid", "/completed"))}
    annotations = {key: value for key, value in metadata.get("annotations", {}).items() if "accelgate" in key}
    groups = {
        group: [{key: each[key] for key in ("name", "image", "resources")} for each in spec[group]]
        for group in ("initContainers", "containers")
        if group in spec
    }
    kept = {key: spec[key] for key in _OF_A_POD if key in spec}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": groups | kept}


def check_recording(source, pods):
    """`pods`, by name, are from a namespace that accelgate leaves alone."""
    made = {name: _essentials(raw) for name, raw in pods.items()}
    if os.environ.get("RECORD"):
        everything = (json.loads(FILE.read_text()) if FILE.exists() else {}) | {source: made}
        blocks = (
            f'"{key}": {{\n' + ",\n".join(f'  "{name}": {json.dumps(it[name])}' for name in sorted(it)) + "\n}"
            for key, it in sorted(everything.items())
        )
        FILE.write_text("{" + ", ".join(blocks) + "}\n")
    assert made == recorded(source)
