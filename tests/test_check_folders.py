"""`check` on a whole repository."""

import json

import pytest
import yaml

from tests.builders import GPU, GPU_TOLERATION, pod
from tests.in_process import accelgate

REPOSITORY = {
    "app/pod.yaml": yaml.dump(pod({GPU: 1})),
    "app/legacy/pod.yaml": yaml.dump(pod(tolerations=[GPU_TOLERATION])),
    "app/envsubst.yaml": yaml.dump(pod({GPU: "${GPUS}"})),
    "app/nodepool.yaml": "apiVersion: karpenter.sh/v1\nkind: NodePool\nmetadata:\n  name: ${A}\nspec: {template: {}}",
    "app/jinja.yaml": "kind: Pod\n{% if gpu %}\nspec: {}\n{% endif %}",
    "app/inline.yaml": "kind: Pod\nmetadata:\n  name: {{ name }}-x\n",
    "chart/Chart.yaml": "apiVersion: v2\nname: a",
    "chart/values.yaml": "kind: DaemonSet\nreplicas: 1",
    "chart/values-prod.yaml": "kind: a\nkind: b",
    "chart/templates/quoted.yaml": yaml.dump(pod(nodeName="{{ .Values.node }}")),
    "tsconfig.json": '{"a": 1, // a comment\n"b": [}',
}


@pytest.fixture
def repository(tmp_path):
    for name, text in REPOSITORY.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_folders_templates_and_values_are_counted_in_one_line(repository):
    done = accelgate("check", repository)
    assert (done.returncode, done.stdout.splitlines()[-1][:19]) == (1, "2 pods in 2 objects")
    assert done.stderr == "note: passed over 5 unrendered templates, 4 values or other files; -o json lists them\n"


@pytest.mark.parametrize("pattern", ["legacy", "legacy/", "app/legacy", "**/legacy/**", "leg*/*.yaml", "{}/app/legacy"])
def test_exclude(repository, pattern):
    done = accelgate("check", repository, "--exclude", pattern.format(repository), "-o", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, len(report["results"])) == (0, 1)
    assert sum(each["reason"] == "excluded path" for each in report["passedOver"]) == 1


@pytest.mark.parametrize("path", ["app/jinja.yaml", "app/envsubst.yaml", "chart"])
def test_a_named_template_or_a_folder_of_nothing_else_exits_2(repository, path):
    assert accelgate("check", repository / path).returncode == 2


def test_braces_in_a_script_do_not_hide_a_broken_manifest(tmp_path):
    (tmp_path / "a.yaml").write_text("kind: Workflow\nsource: |\n  echo {{inputs.x}}\n  date\nspec:\n\ta: 1\n")
    assert "a.yaml:6: a tab" in accelgate("check", tmp_path).stderr


@pytest.mark.parametrize(
    "text",
    [
        "data:\n  chat: |\n    {% for m in messages %}\n\n    {{ m }}\n",
        "args:\n- >-\n  {{ m }}\n",
        "data:\n  chat: 'a long line\n    {% endfor %}'\n",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_jinja_in_a_string_does_not_make_a_broken_file_a_template(tmp_path, text, order):
    documents = [f"apiVersion: v1\nkind: ConfigMap\n{text}", "kind: Pod\nspec:\n  a: 1\n b: 2\n"]
    (tmp_path / "a.yaml").write_text("---\n".join(documents[::order]))
    (tmp_path / "b.yaml").write_text(yaml.dump(pod()))
    done = accelgate("check", tmp_path)
    assert (done.returncode, "a.yaml:" in done.stderr) == (2, True)
