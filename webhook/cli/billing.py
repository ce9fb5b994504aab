"""The options for the bill, which `scan` and `monitor` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from webhook.cli.options import read_duration
from webhook.errors import InputError
from webhook.kube.selectors import is_label_key
from webhook.text import brief

if TYPE_CHECKING:
    from webhook.scan.report import BillingOptions

PrometheusUrl = Annotated[
    str | None,
    typer.Option("--prometheus", metavar="URL", help="Read device activity and Karpenter's prices from here."),
]
TokenFile = Annotated[
    str | None, typer.Option("--prometheus-token-file", metavar="FILE", help="A bearer token for Prometheus.")
]
CaFile = Annotated[
    str | None, typer.Option("--prometheus-ca-file", metavar="FILE", help="The CA of Prometheus' certificate.")
]
UnusedAfter = Annotated[
    str, typer.Option(metavar="DURATION", help="How long a pod's devices must be quiet to count as unused.")
]
GroupBy = Annotated[
    str | None, typer.Option(metavar="LABEL", help="Name owners by this label of a pod, or else of its namespace.")
]

_MONTH_SECONDS = 30 * 24 * 3600


def read_billing(
    url: str | None, token_file: str | None, ca_file: str | None, unused_after: str, group_by: str | None
) -> "BillingOptions":
    """Check the options, and return the settings of the bill."""
    from webhook.cost.prometheus import Prometheus
    from webhook.scan.report import BillingOptions

    seconds = read_duration(
        "--unused-after", unused_after, "30m or 48h, from 10s to 720h", least=10, most=_MONTH_SECONDS
    )
    if group_by and not is_label_key(group_by):
        raise InputError(f"--group-by {brief(group_by)}: write one label's key, such as team or example.com/team")
    if url is None and (token_file or ca_file):
        raise InputError("--prometheus-token-file and --prometheus-ca-file need a URL; give --prometheus too")
    prometheus = None if url is None else Prometheus(url, token_file, ca_file)
    return BillingOptions(prometheus, seconds, group_by or "")
