"""accelgate pools"""

from typing import TYPE_CHECKING, Annotated

import typer

from webhook.cli.check import Exclude
from webhook.cli.common import BAD_INPUT, FINDING, complain, read_policy, say
from webhook.documents.files import Search
from webhook.documents.writer import as_yaml
from webhook.policy.model import Policy
from webhook.text import counted, listed

if TYPE_CHECKING:
    from webhook.nodegroups.derive import Derived

_SOURCES = "eksctl ClusterConfigs, NodePools, Nodes, `terraform show -json` or `aws eks describe-nodegroup`"


def pools(
    files: Annotated[list[str], typer.Argument(metavar="FILE|DIR|-...", help=f"{_SOURCES}.")],
    check: Annotated[
        str | None, typer.Option(metavar="POLICY", help="Show what this policy lacks instead, and exit 1 if anything.")
    ] = None,
    exclude: Exclude = None,
) -> None:
    """Print a policy for the accelerator node groups in these files. Warnings go to standard error."""
    from webhook.nodegroups.derive import derive
    from webhook.nodegroups.sources import read_groups

    policy = read_policy(check)
    # Without its pools, which would split and rename the groups of Nodes.
    plain = Policy(policy.settings.model_copy(update={"pools": ()}))
    groups, warnings, errors = read_groups(files, plain, search := Search(exclude or ()))
    derived, lacking = derive(groups, policy.accelerators), False
    errors += derived.errors
    warnings += [*search.warnings_of_used_files, *derived.warnings]
    if not derived.understood:
        errors = errors or [f"{', '.join(files)}: no node group was understood; give {_SOURCES}"]
    elif check is not None:
        lacking = _print_differences(derived, policy, check)
    else:
        print(as_yaml(derived.policy), end="")
        warnings += [] if derived.pools else ["found no accelerator node group, so the policy declares no pool"]
    for warning in warnings:
        complain(warning, "warning")
    for error in errors:
        complain(error)
    raise typer.Exit(BAD_INPUT if errors else FINDING if lacking else 0)


def _print_differences(derived: "Derived", policy: Policy, name: str) -> bool:
    from webhook.nodegroups.derive import differences

    found = list(differences(derived, policy))
    for message, lines in found:
        say((message, "bold red"))
        for line in lines:
            say((line, {"+": "green", "-": "red"}.get(line[0], "dim")))
    say((f"{name} has {len(derived.pools) - len(found)} of {counted(len(derived.pools), 'pool')} in full", "bold"))
    if derived.in_doubt:
        say(f"The files don't say enough to check all of: {listed((it.name for it in derived.in_doubt), 20)}")
    return bool(found)
