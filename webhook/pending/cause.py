"""The answer to why a pod has no node."""

from typing import NamedTuple

from webhook.fixes import Fix, recreate
from webhook.state.pod import Pod


class Cause(NamedTuple):
    """Why a pod has no node."""

    message: str
    fix: Fix
    needs_a_new_pod: bool = False
    is_lasting: bool = False  # no node that may be on its way could disprove it, so the scan reports it at once

    def fix_for(self, pod: Pod) -> Fix:
        return self.fix + (recreate(pod) if self.needs_a_new_pod else ())
