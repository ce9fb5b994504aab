"""Runs a command without starting Python again, which is most of what a short one costs."""

import contextlib
import io
import os
import subprocess
from unittest import mock

import pytest

from devcluster.process import clean_environment
from webhook.cli import main


def accelgate(*arguments, stdin=""):
    """Run the command, and return its exit status and output as `subprocess.run` would."""
    command = ["accelgate", *map(str, arguments)]
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.dict(os.environ, clean_environment(), clear=True),
        mock.patch.multiple("sys", argv=command, stdin=io.TextIOWrapper(io.BytesIO(stdin.encode()))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(command, ended.value.code, *(it.buffer.getvalue().decode() for it in (out, err)))
