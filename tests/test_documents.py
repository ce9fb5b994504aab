"""Files as people save them."""

import json

import pytest

from tests.builders import EXAMPLES
from webhook.documents.reader import read_documents
from webhook.documents.writer import as_yaml
from webhook.errors import InputError
from webhook.policy.load import parse_policy

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-be"),
    "empty-documents": lambda text: f"---\n# nothing\n---\n{text}---\n\n...\n".encode(),
}


def read(data):
    return [each.value for each in read_documents(data.encode() if isinstance(data, str) else data, "f.yaml")]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_the_way_a_file_is_saved_changes_nothing(save):
    workloads, policy = ((EXAMPLES / "flyte" / name).read_text() for name in ("workloads.yaml", "policy.yaml"))
    assert read(save(workloads)) == read(workloads)
    assert parse_policy(save(policy), "p").settings == parse_policy(policy.encode(), "p").settings


def test_scalars_mean_what_they_mean_to_kubectl():
    values = ["2024-01-01", "=", "12:30", True, False, 511, 1000.0, 1000, None, "1", "5", ".inf"]
    assert read("[2024-01-01, =, 12:30, y, off, 0777, 1e3, 1_000, ~, '1', !!str 5, .inf]") == [values]
    assert read(as_yaml([*values, "y", "1e3", "", "a\nb"])) == [[*values, "y", "1e3", "", "a\nb"]]


def test_anchors_and_merge_keys_give_separate_copies():
    [value] = read("a: &a {x: [1], y: 2}\nb: {y: 3, <<: [*a, {x: 0, z: 4}]}\nc: *a")
    assert value["b"] == {"x": [1], "y": 3, "z": 4}
    assert value["a"] == value["c"]
    assert value["a"]["x"] is not value["c"]["x"]


def test_json_with_tabs_and_json_streams():
    assert read('{\n\t"a": "b:\\u003a"\n}') == [{"a": "b::"}]
    assert read('{"a": 1}\n{\n\t"b": "\\/"\n}{"c": 3}') == [{"a": 1}, {"b": "/"}, {"c": 3}]
    assert read(json.dumps({"a": "😀"}) * 2) == [{"a": "😀"}] * 2


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("a: 1\nimage: {{ .Values.image }}\n", "f.yaml:2: an unrendered template"),
        ("{{- if .Values.on }}\nkind: Pod\n{{- end }}\n", "f.yaml:1: an unrendered template"),
        ("a:\n  b: 1\n  {{- with .x }}\n  c: 1\n", "f.yaml:3: an unrendered template"),
        ("a:\n\tb: 1\n", "f.yaml:2: a tab"),
        ("a:\n  b: 1\n\tc: 1\n", "f.yaml:3: a tab"),
        ("a: 1\nb: 2\na: 3\n", 'f.yaml:3: duplicate key "a"'),
        ('{"a": 1,\n "a": 2}', 'f.yaml:2: duplicate key "a"'),
        ("a: [1,\nb: 2\n", "f.yaml:3: not valid YAML"),
        ("```yaml\na: 1\n```\n", "f.yaml:1: a Markdown fence"),
        ("a:\xa01\nb: 2\n", "f.yaml:1: a no-break space"),
        ("a: &a [*a]", "f.yaml:1: the alias"),
        (b"a: 1\nb: caf\xe9", "f.yaml:2: not valid UTF-8"),
        ("a: 1\nb: \x01", "f.yaml:2: a control character"),
        ("[" * 100_000, "f.yaml:1: nested more than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_gives_the_file_the_line_and_the_cause(text, start):
    with pytest.raises(InputError) as error:
        read(text)
    assert str(error.value).startswith(start)


@pytest.mark.parametrize("text", ["a: 1\na: 2\n", '{"a": 1,\n "a": 2}'])
def test_a_repeated_key_can_be_read_as_kubectl_does(text):
    warnings = []
    assert [each.value for each in read_documents(text.encode(), "f", warnings=warnings)] == [{"a": 2}]
    assert warnings == ['f:2: duplicate key "a"; the last one counts']


def test_json_values_keep_their_lines_and_yaml_may_follow():
    documents = read_documents(b'\n{"a":\n 1e999}\n\n[NaN, 0.5]\n---\nb: 1\n', "f")
    assert [each[1:] for each in documents] == [(2, {"a": "1e999"}), (5, ["NaN", 0.5]), (7, {"b": 1})]
