"""`kubectl apply` drops the tolerations that we added, and the record says which of them to put back."""

import pytest

from webhook.decision.existing import restoring_patch


def restored_keys(entry):
    tolerations = [{"key": key, "operator": "Exists"} for key in ("own", "a", "b", "h")]
    metadata = {"annotations": {"accelgate.io/applied": f"tolerations={entry}"}}
    old = {"metadata": metadata, "spec": {"tolerations": tolerations}}
    new = {"metadata": metadata, "spec": {"tolerations": tolerations[:1]}}
    return [operation["value"]["key"] for operation in restoring_patch(old, new)]


@pytest.mark.parametrize(
    ("entry", "keys"),
    [("a", ["a"]), ("a, b", ["a", "b"]), ("a, b, c, d, e, f and 2 more", ["a", "b", "h"])],
)
def test_the_record_names_the_tolerations_to_restore_or_stands_for_all(entry, keys):
    assert restored_keys(entry) == keys
