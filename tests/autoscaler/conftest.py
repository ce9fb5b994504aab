from pathlib import Path

import pytest

from devcluster.karpenter_build import VERSION, karpenter_tools
from devcluster.tools import KUBERNETES, Unavailable
from tests.autoscaler.cluster import autoscaled_cluster

_HERE = Path(__file__).resolve().parent
_ROWS = pytest.StashKey[list]()


def pytest_ignore_collect(config):
    """These tests need Go and minutes, so they run only when the command line names them."""
    named = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    return None if any(path.is_relative_to(_HERE) for path in named) else True


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(_ROWS, None):
        terminalreporter.section("accelerator nodes left up after the job ended")
        terminalreporter.line("| the cluster | without accelgate | with accelgate |\n|---|---|---|")
        for row in rows:
            terminalreporter.line(f"| {' | '.join(row)} |")
        terminalreporter.line(
            f"\nKarpenter {VERSION} (kwok provider, consolidationPolicy: WhenEmpty), Kubernetes {KUBERNETES}, "
            "a default install with no policy."
        )


@pytest.fixture(scope="session")
def report(pytestconfig):
    """Adds a row to the table that ends the run."""
    return lambda *cells: pytestconfig.stash.setdefault(_ROWS, []).append(cells)


@pytest.fixture(scope="package")
def shared_cluster(tools):
    try:
        karpenter_tools()
    except Unavailable as error:
        pytest.exit(str(error), returncode=1)
    with autoscaled_cluster() as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """With no NodePool, node, pod or policy."""
    yield shared_cluster
    shared_cluster.reset()


@pytest.fixture(params=["no-policy", "printed-policy"])
def set_up(request, cluster):
    """Adds NodePools. The test runs once on a default install, and once with the policy that `pools` prints."""

    def add(*pools):
        cluster.add_pools(*pools)
        if request.param == "printed-policy":
            cluster.use_printed_policy()

    return add
