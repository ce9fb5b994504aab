"""Options and printing that the commands share."""

import sys
from typing import Annotated

import typer

from webhook.documents.writer import as_json
from webhook.policy.load import load_policy
from webhook.policy.model import Policy
from webhook.text import printable

FINDING, BAD_INPUT = 1, 2

PolicyFile = Annotated[
    str | None, typer.Option("--policy", metavar="FILE", envvar="ACCELGATE_POLICY", help="The policy file.")
]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", help="As in kubectl.")]
PricesFile = Annotated[
    str | None, typer.Option("--prices", metavar="FILE", help="Your own prices: a CSV of instance_type,usd_per_hour.")
]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="As in kubectl.")]


def read_policy(path: str | None) -> Policy:
    return Policy() if path is None else load_policy(path)


def complain(message: str, level: str = "error") -> None:
    for line in message.split("\n"):
        print(f"{level}: {printable(line)}", file=sys.stderr)


def say(*parts: str | tuple[str, str]) -> None:
    """Print one line of text and (text, colour) parts. It is plain when piped, and never markup."""
    safe = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(soft_wrap=True).print(Text.assemble(*safe))
    else:
        print("".join(text for text, _ in safe).rstrip())


def print_json(value: object) -> None:
    sys.stdout.buffer.write(as_json(value))
