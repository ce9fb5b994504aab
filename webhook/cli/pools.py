"""accelgate pools"""

from typing import Annotated

import typer

from webhook.cli.common import BAD_INPUT, complain
from webhook.documents.scalars import as_written
from webhook.documents.yaml_writer import as_yaml
from webhook.manifests.objects import read_some_objects


def pools(
    files: Annotated[list[str], typer.Argument(metavar="FILE|DIR|-...", help="ClusterConfigs, NodePools or Nodes.")],
) -> None:
    """Print a policy for the accelerator node groups in these files. Warnings go to standard error."""
    from webhook.nodegroups.derive import derive_policy

    inputs = read_some_objects(files, as_written)
    if inputs.objects:
        policy, warnings = derive_policy(inputs)
        print(as_yaml(policy), end="")
        for warning in warnings:
            complain(warning, "warning")
    for error in inputs.errors:
        complain(error)
    raise typer.Exit(BAD_INPUT if inputs.errors else 0)
