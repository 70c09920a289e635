"""Whether the search behind a result was strong enough for its figure to be trusted."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feint.core.result import Result

_FALLBACK_NOTE = re.compile(r"The (model|policy) gives (no gradients|only labels)|No exact method fits")
"""The start of each note that records a fallback. Stored runs of every format have these."""


def describe_unreliability(result: Result) -> str | None:
    """Return a sentence on why the figure under attack may be far too high, or None if nothing suggests that."""
    threat = result.threats[-1]
    if result.settings.smoothing or threat.eps == 0:
        return None
    has_open_samples = threat.eps is None or not result.kind.classifies or (result.status == "unbroken").any()
    # A smaller budget has its own survivors, which are open unless they are certified.
    has_open_samples = has_open_samples or any(
        ((column > 0) & (result.rows.proved < budget.radius)).any()
        for budget, column in zip(result.threats, result.rows.robust.T, strict=True)
    )
    if not has_open_samples:
        return None
    if any(check.doubts for check in result.checks):
        reason = "a check of the search failed"
    elif result.settings.attack is None and any(map(_FALLBACK_NOTE.match, result.notes)):
        reason = "the search fell back to queries, which are far weaker than gradients"
    else:
        return None
    return f"The figure under attack is unreliable and may be too high: {reason}."
