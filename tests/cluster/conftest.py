import itertools

import pytest

from devcluster.objects import clear_namespace, create_namespace
from devcluster.plane import control_plane
from devcluster.release import FAIL_CLOSED, installed

_numbers = itertools.count()


@pytest.fixture(scope="package")
def plane(tools):
    with control_plane() as running:
        running.start_controllers()
        yield running


@pytest.fixture
def new_namespace(plane):
    """Makes namespaces. They and all nodes are emptied after the test."""
    made = []

    def create(mode=None):
        made.append(create_namespace(plane, f"test-{next(_numbers)}", mode))
        return made[-1]

    yield create
    for name in made:
        clear_namespace(plane, name)
        plane.call("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": {"accelgate.io/mode": "off"}}})
    plane.call("DELETE", "/api/v1/nodes")


@pytest.fixture(scope="module")
def release(plane):
    """Fails closed, so that a call that doesn't arrive can't pass for a verdict."""
    with installed(plane, FAIL_CLOSED) as running:
        yield running


@pytest.fixture
def enforcing(release, new_namespace):
    """Sets the policy, and returns a namespace in which it is enforced."""
    release.forget_groups()  # those of the tests before

    def set_up(policy=None):
        release.use_policy(policy or {}, FAIL_CLOSED)
        namespace = new_namespace("enforce")
        release.wait_until_called(namespace)
        return namespace

    return set_up
