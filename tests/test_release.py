"""The parts of `make release` that need no image. tests/node runs all of it."""

import os
import subprocess
import sys
import tarfile

import pytest
import yaml

from devcluster import ROOT
from devcluster.tools import Unavailable, install
from scripts.release import package_chart
from webhook import __version__

pytestmark = pytest.mark.programs


@pytest.mark.parametrize(
    ("registry", "image"), [(None, "accelgate"), ("example.com:5000/a", "example.com:5000/a/accelgate")]
)
def test_the_packaged_chart_names_the_image_that_goes_with_it(tools, tmp_path, registry, image):
    with tarfile.open(package_chart(tmp_path, registry)) as chart:
        values, metadata = (yaml.safe_load(chart.extractfile(f"accelgate/{it}.yaml")) for it in ("values", "Chart"))
    assert (values["image"]["repository"], metadata["appVersion"]) == (image, __version__)


def test_a_registry_with_a_scheme_is_refused_before_anything_is_built():
    command = [sys.executable, "-m", "scripts.release", "--registry=oci://127.0.0.1:1/a"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "write a host" in done.stderr) == (2, True)


def test_the_workflows_pass_actionlint():
    try:
        programs = install("actionlint", "actionlint", "shellcheck")
    except Unavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    command = [programs / "actionlint", f"-shellcheck={programs}/shellcheck", *ROOT.glob(".github/workflows/*")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
