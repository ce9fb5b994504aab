import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from devcluster import ROOT
from devcluster.server import Server
from devcluster.tools import Unavailable, kubernetes_tools, prometheus_tools

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=10_000)
settings.load_profile("seeded")

os.environ["KUBECONFIG"] = os.devnull

_FIXTURES_WITH_PROGRAMS = {"tools", "prometheus", "server"}


@pytest.hookimpl(tryfirst=True)  # before -m chooses among the tests
def pytest_collection_modifyitems(items):
    """Mark the tests whose fixtures start a program. A test that starts one by itself has the mark written on it."""
    for item in items:
        if _FIXTURES_WITH_PROGRAMS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.programs)


@pytest.fixture(scope="session")
def tools():
    try:
        return kubernetes_tools()
    except Unavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no control plane: {error}")


@pytest.fixture(scope="session")
def prometheus():
    """The folder with `prometheus` and `promtool`."""
    try:
        return prometheus_tools()
    except Unavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no Prometheus: {error}")


@pytest.fixture
def chart_with_old_defaults(tmp_path):
    """A copy of the chart whose values.yaml is that of the first release."""
    chart = shutil.copytree(ROOT / "charts" / "accelgate", tmp_path / "chart")
    shutil.copy(ROOT / "tests" / "first-chart-values.yaml", chart / "values.yaml")
    return chart


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A bare `accelgate serve`."""
    with Server(["serve"], tmp_path_factory.mktemp("server") / "log") as running:
        running.wait_until_ready()
        yield running
