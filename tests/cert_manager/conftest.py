from pathlib import Path

import pytest

from devcluster import cert_manager
from devcluster.objects import create_namespace
from devcluster.plane import control_plane
from devcluster.release import NAMESPACE
from tests.node.cluster import TEAM

_HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    """These tests need a Go build, so they run only when the command line names them."""
    named = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    return None if any(path.is_relative_to(_HERE) for path in named) else True


@pytest.fixture
def plane(tools):
    """A new one for each test, with cert-manager's controller, because its Secrets outlive a release."""
    with control_plane() as running:
        cert_manager.add_kinds(running)
        create_namespace(running, NAMESPACE)
        create_namespace(running, TEAM, "enforce")
        with cert_manager.start(running, "controller"):
            yield running


@pytest.fixture
def cainjector(plane):
    with cert_manager.start(plane, "cainjector") as running:
        yield running
