"""What each level of effort buys."""

from dataclasses import dataclass, replace

from feint.evaluation.search.climb import Recipe


@dataclass(frozen=True)
class Effort:
    rivals: int
    """How many of the likeliest wrong classes every survivor is attacked towards."""
    sweep_steps: int
    """With no budget, the steps towards each of them."""
    share: float
    """Under a composite threat, the runs in a round for each survivor."""
    screening_steps: int
    """The steps of the first estimate for each target class."""
    min_runs: int
    """The runs with which each attack is tried on a small model, however few the survivors."""
    trial_fraction: float
    """The same for each survivor, where that gives more."""
    allocation_scale: float
    """A multiple on the gaps and restarts that the evidence about each attack allows."""
    stretch: int
    """A multiple on the steps of the opening and of every round."""
    patience: int
    """A multiple on the number of rounds."""
    rounds: int
    """With no budget, every three of these add one restart."""
    queries: int
    """Queries a sample where there are no gradients."""
    measured_entries: int
    """The largest input for which it then measures the gradient, one entry at a time."""

    def stretched(self, recipe: Recipe) -> Recipe:
        return replace(recipe, steps=recipe.steps * self.stretch, last_step_size=recipe.last_step_size / self.stretch)

    def against_detectors(self) -> Effort:
        """Two goals at once leave a narrow way between them, which takes more steps to follow."""
        return replace(self, stretch=2 * self.stretch, sweep_steps=3 * self.sweep_steps, screening_steps=12)


EFFORTS = {
    "quick": Effort(3, 3, 0.1, 2, 8, 0.015, 1, 1, 1, 4, 1_000, 0),
    "standard": Effort(9, 4, 0.25, 3, 16, 0.03, 1, 1, 1, 12, 5_000, 1 << 14),
    "thorough": Effort(19, 16, 2, 6, 128, 0.06, 1.5, 3, 3, 60, 25_000, 1 << 18),
}
