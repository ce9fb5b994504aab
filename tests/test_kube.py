import jsonpatch
import pytest

from tests.builders import GPU, container
from webhook.errors import InputError
from webhook.kube.patch import Patch
from webhook.kube.pods import effective_amounts, extended_asks
from webhook.kube.quantity import parse_quantity
from webhook.kube.selectors import Requirement, label_selector_matches
from webhook.kube.taints import Taint, Tolerations
from webhook.kube.times import parse_duration


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("1", 1),
        (2, 2),
        ("1000m", 1),
        ("0.0", 0),
        ("0Gi", 0),
        ("1e3", 1000),
        ("1E", 1e18),
        ("1Ki", 1024),
        (".5", 0.5),
        ("+1", 1),
        ("-1", -1),
        ("1e999999999", 2**63),
        ("1e-999999999", 1e-9),
        ("0e999999999", 0),
    ],
)
def test_quantities(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize("text", ["", "one", "1GB", "1 Gi", "1e", "NaN", "²", True, "9" * 5000])
def test_bad_quantities(text):
    with pytest.raises(InputError, match="not a quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        ({"operator": "Exists"}, True),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "k", "operator": "Exists"}, True),
        ({"key": "k", "value": "v", "effect": "NoSchedule"}, True),
        ({"key": "k", "value": "other"}, False),
        ({"key": "k"}, False),
        ({"key": "other", "operator": "Exists"}, False),
    ],
)
def test_tolerations(toleration, tolerates):
    assert Tolerations([toleration]).tolerate(Taint("k", "v")) is tolerates


@pytest.mark.parametrize(
    ("operator", "values", "accepted"),
    [
        ("In", ["2"], ["2"]),
        ("NotIn", ["2"], [None, "10", "x"]),
        ("Exists", [], ["2", "10", "x"]),
        ("DoesNotExist", [], [None]),
        ("Gt", ["3"], ["10"]),
        ("Lt", ["3"], ["2"]),
    ],
)
def test_requirements(operator, values, accepted):
    assert list(filter(Requirement("k", operator, values).accepts, [None, "2", "10", "x"])) == accepted


def test_a_missing_label_selector_matches_nothing_and_an_empty_one_everything():
    assert (label_selector_matches(None, {}), label_selector_matches({}, {})) == (False, True)


def test_init_containers_take_turns_and_sidecars_add_up():
    sidecar = container({GPU: 1}, restartPolicy="Always")
    spec = {"initContainers": [container({GPU: 3}), sidecar], "containers": [container({GPU: 1}), container({GPU: 2})]}
    assert effective_amounts(extended_asks(spec)) == {GPU: 4}
    spec["initContainers"].append(container({GPU: 4}))
    assert effective_amounts(extended_asks(spec)) == {GPU: 5}


@pytest.mark.parametrize("root", [{}, {"a": None}, {"a": {}}, {"a": {"b": None}}])
def test_a_patch_creates_each_missing_parent_once(root):
    patch = Patch(root)
    patch.set(("a", "b", "x/y~"), 1)
    patch.set(("a", "b", "z"), 2)
    assert jsonpatch.apply_patch(root, patch.operations) == {"a": {"b": {"x/y~": 1, "z": 2}}}


def test_durations():
    assert [parse_duration(text) for text in ("1h30m", "0s", "1.5s", "", "5", "1d")] == [5400, 0, 1.5, None, None, None]


def test_durations_in_every_spelling_that_go_takes():
    good = {"0": 0, "+0": 0, ".5h": 1800, "1.m": 60, "+2s": 2, "1000000\u00b5s": 1, "1m.5s": 60.5}
    assert {text: parse_duration(text) for text in good} == good
    assert {parse_duration(text) for text in (".s", "00", "+", "1h 1m", "-1s", "1s\n", "9999999h")} == {None}
