"""Dumps in a form that isn't read. The error names the cause, and what to do."""

import gzip
import json

import pytest
import yaml

from tests.in_process import accelgate
from tests.scanned import gpu_node, running

LIST = {"apiVersion": "v1", "items": [gpu_node(), running()], "kind": "List"}
JSON, YAML = json.dumps(LIST, indent=4), yaml.safe_dump(LIST)
LARGE = json.dumps(LIST | {"items": [gpu_node() | {"padding": "x" * 2**20}]})
LOGS = "\n==== START logs for container main of pod a/b ====\nhello\n==== END logs for container main of pod a/b ====\n"
FORMS = {
    "gzip": (gzip.compress(JSON.encode()), "compressed; unpack it first, as in: gunzip -c"),
    "appended": ((YAML + YAML).encode(), "put a line with --- before it"),
    "cluster-info": ((JSON + LOGS + JSON).encode(), "cluster-info dump"),
    "large cluster-info": ((LARGE + LOGS + JSON).encode(), "cluster-info dump"),
    "cut JSON": (JSON[:-40].encode(), "cut short"),
    "cut second JSON": (f"{JSON}\n{JSON[:300]}".encode(), "cut short"),
    "cut YAML": (YAML.removesuffix("kind: List\n").encode(), "cut short"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_error_names_the_form(form, tmp_path):
    data, words = FORMS[form]
    (tmp_path / "dump").write_bytes(data)
    done = accelgate("scan", "--from", tmp_path / "dump")
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.parametrize("form", ["appended", "cut YAML"])
def test_a_file_in_a_folder_loses_no_objects_in_silence(form, tmp_path):
    data, words = FORMS[form]
    (tmp_path / "nodes.json").write_text(JSON)
    (tmp_path / "pods.yaml").write_bytes(data)
    assert words in accelgate("scan", "--from", tmp_path).stderr


def test_json_that_ends_anywhere_is_cut_short():
    text = '{"kind": "List", "items": [{"a": true, "b": null, "c": 1.5, "d": "x\\u00e9"}]}'
    for end in range(2, len(text)):
        assert "cut short" in accelgate("scan", "--from", "-", stdin=text[:end]).stderr, text[:end]


def test_a_kind_with_spaces_around_it_is_not_passed_over():
    dump = json.dumps([gpu_node(), gpu_node(name="other") | {"kind": " Node "}])
    assert "did you mean Node?" in accelgate("scan", "--from", "-", stdin=dump).stderr
