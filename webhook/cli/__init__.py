"""The `accelgate` command. Each command imports what it needs when it runs, so that the others start quickly."""

import sys
from typing import Annotated

import typer

from webhook import __version__
from webhook.cli import check, pools, scan, serve, verify
from webhook.cli.common import BAD_INPUT, complain
from webhook.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve.serve, check.check, pools.pools, scan.scan, verify.verify):
    app.command()(command)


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
