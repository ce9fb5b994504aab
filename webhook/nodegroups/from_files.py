"""Reads the node groups in the user's files and derives pools from them, with the warnings and errors of both steps."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.documents.files import Search
from webhook.nodegroups.derive import Derived, derive
from webhook.nodegroups.sources import read_groups
from webhook.policy.model import Policy


class PoolsInFiles(NamedTuple):
    derived: Derived
    warnings: list[str]
    errors: list[str]


def pools_from_files(files: list[str], exclude: Sequence[str], policy: Policy) -> PoolsInFiles:
    """Return the pools that the files describe. The policy says which devices are accelerators."""
    # The policy's own pools would split and rename the groups of Nodes.
    without_pools = Policy(policy.settings.model_copy(update={"pools": ()}))
    search = Search(exclude)
    groups, warnings, errors = read_groups(files, without_pools, search)
    derived = derive(groups, policy.accelerators)
    return PoolsInFiles(
        derived=derived,
        warnings=[*warnings, *search.warnings_of_used_files, *derived.warnings],
        errors=[*errors, *derived.errors],
    )
