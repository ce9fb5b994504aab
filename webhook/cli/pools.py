"""`accelgate pools`: reads node groups from files, and prints a policy for them or what a policy lacks."""

from typing import TYPE_CHECKING, Annotated

import typer

from webhook.cli.exit_status import BAD_INPUT, FINDING, FINE
from webhook.cli.options import Exclude, read_policy
from webhook.cli.printing import complain, say
from webhook.documents.writer import as_yaml
from webhook.policy.model import Policy
from webhook.text import counted, listed

if TYPE_CHECKING:
    from webhook.nodegroups.derive import Derived

_SOURCES = "eksctl ClusterConfigs, NodePools, Nodes, `terraform show -json` or `aws eks describe-nodegroup`"
_DIFF_STYLES = {"+": "green", "-": "red"}


def pools(
    files: Annotated[list[str], typer.Argument(metavar="FILE|DIR|-...", help=f"{_SOURCES}.")],
    check: Annotated[
        str | None, typer.Option(metavar="POLICY", help="Show what this policy lacks instead, and exit 1 if anything.")
    ] = None,
    exclude: Exclude = None,
) -> None:
    """Print a policy for the accelerator node groups in these files. Warnings go to standard error."""
    from webhook.nodegroups.from_files import pools_from_files

    policy = read_policy(check)
    derived, warnings, errors = pools_from_files(files, exclude or (), policy)

    policy_lacks_something = False
    if not derived.understood:
        if not errors:
            errors.append(f"{', '.join(files)}: no node group was understood; give {_SOURCES}")
    elif check is not None:
        policy_lacks_something = _print_differences(derived, policy, check)
    else:
        print(as_yaml(derived.policy), end="")
        if not derived.pools:
            warnings.append("found no accelerator node group, so the policy declares no pool")

    for warning in warnings:
        complain(warning, "warning")
    for error in errors:
        complain(error)
    if errors:
        raise typer.Exit(BAD_INPUT)
    raise typer.Exit(FINDING if policy_lacks_something else FINE)


def _print_differences(derived: "Derived", policy: Policy, policy_file: str) -> bool:
    """Print what the policy lacks of the derived pools, and return whether it lacks anything."""
    from webhook.nodegroups.derive import differences

    lacking = list(differences(derived, policy))
    for message, diff in lacking:
        say((message, "bold red"))
        for line in diff:
            say((line, _DIFF_STYLES.get(line[0], "dim")))
    complete = len(derived.pools) - len(lacking)
    say((f"{policy_file} has {complete} of {counted(len(derived.pools), 'pool')} in full", "bold"))
    if derived.in_doubt:
        names = [pool.name for pool in derived.in_doubt]
        say(f"The files don't say enough to check all of: {listed(names, 20)}")
    return bool(lacking)
