"""The `accelgate` command. Each command imports what it needs when it runs, so that the others start quickly."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from webhook import __version__
from webhook.cli import check, explain, monitor, pools, scan, serve, verify
from webhook.cli.common import BAD_INPUT, complain
from webhook.errors import InputError

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


def _failing_cleanly(command: Callable[..., None]) -> Callable[..., None]:
    """Python and Typer would exit with 1 on these, which means a finding."""

    @functools.wraps(command)
    def run(**options: object) -> None:
        try:
            try:
                command(**options)
            finally:
                sys.stdout.flush()
        except MemoryError:
            raise InputError("out of memory; give it more, or less input at a time") from None
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
            if isinstance(error, BrokenPipeError):
                raise typer.Exit(_CLOSED_PIPE) from None
            raise InputError(f"{error.filename or 'the output'}: {error.strerror or error}") from None

    return run


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve.serve, check.check, pools.pools, scan.scan, explain.explain, monitor.monitor, verify.verify):
    app.command()(_failing_cleanly(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"accelgate {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keep stray pods off GPU and Trainium nodes. Exit status: 0 fine, 1 a rejection or a finding, 2 bad input."""


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a name that the terminal can't show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="accelgate")
    except InputError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
