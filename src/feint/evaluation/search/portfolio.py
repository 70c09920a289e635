"""The attacks that the gradient search chooses among, by name."""

from dataclasses import dataclass, replace

from feint.attacks import APGD, FAB, FMN, SigmaZero
from feint.core.attack import Attack
from feint.evaluation.search.climb import Recipe


@dataclass(frozen=True)
class Portfolio:
    """The recipes for one norm. Gaps are as `allocation` defines them, and are where each search begins."""

    opening: dict[str, Recipe]
    """Untargeted runs that every sample gets."""
    targeted: Recipe
    """One run on each pair that screening leaves within `targeted_gap`."""
    targeted_gap: float
    restarts: dict[str, Recipe]
    """Targeted runs that differ in loss, step size, starting point and gradient smoothing."""
    restart_gap: float
    scatter: Recipe | None = None
    """Very many short runs on the pairs near the boundary."""


SCREENING = Recipe(3, softness=1, last_step_size=1)
"""A first estimate of the margin that can be reached for each target class."""
LONG = Recipe(36, softness=0.7, step_size=0.7, last_step_size=0.03, momentum=0.3, noise=3)
POLISH = Recipe(12, softness=0.2, step_size=0.7, last_step_size=0.003, momentum=0.5, noise=0, warm=True, precise=True)
LAST = Recipe(28, softness=0.15, step_size=1, last_step_size=0.003, momentum=0.5, noise=1, warm=True, precise=True)

_DENSE = Portfolio(
    opening={
        "cross-entropy": Recipe(6, softness=1, last_step_size=0.2, noise=0),
        "normalized cross-entropy": Recipe(7, softness=1, last_step_size=0.2, normalized=True),
    },
    targeted=Recipe(6, softness=1, last_step_size=0.25),
    targeted_gap=0.4,
    restarts={
        "margin decomposition": Recipe(12, softness=1, warmup="target"),
        "normalized margin": Recipe(12, softness=1, normalized=True),
        # Long steps on smoothed gradients lead every start to the same point. These are short, and from a corner.
        "corner starts": Recipe(12, softness=0.5, step_size=0.7, noise=3),
        "wide smoothing": Recipe(12, softness=3),
        "diversified starts": Recipe(12, softness=0.7, warmup="random", normalized=True),
        "warm starts": Recipe(12, softness=0.2, step_size=0.7, last_step_size=0.03, warm=True),
    },
    restart_gap=0.05,
)
# In L1 the search is over which few elements to change, and a local maximum says less about the global one.
_SHRINKING = Recipe(20, softness=1, last_step_size=0.25, momentum=0.5, initial_radius=3)
_L1 = replace(
    _DENSE,
    targeted=replace(_SHRINKING, steps=10),
    targeted_gap=1.2,
    restarts={
        "margin decomposition": replace(_SHRINKING, softness=0.5, warmup="target"),
        "normalized margin": replace(_SHRINKING, normalized=True),
        "warm starts": Recipe(16, softness=0.2, step_size=1, last_step_size=0.05, noise=0.5, warm=True),
    },
    restart_gap=0.2,
    scatter=Recipe(8, softness=0.06, step_size=3, last_step_size=1.2, noise=4),
)


def get_portfolio(norm: str) -> Portfolio:
    return _L1 if norm == "L1" else _DENSE


def build_audit_attacks(norm: str, targeted: bool, stretch: int) -> dict[str, Attack]:
    """Return published attacks that share no optimizer, step schedule or gradient smoothing with the recipes above."""
    if norm not in APGD.norms:
        return {"sigma-zero": SigmaZero(30 * stretch), "FMN": FMN(30 * stretch)}
    return {
        "APGD-T": APGD(10 * stretch, loss="dlr", rivals=None if targeted else 2 * stretch),
        "APGD-CE": APGD(10 * stretch),
        "FAB": FAB(6 * stretch, candidates=1),
    }
