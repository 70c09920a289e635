"""Whether a new model is worse than an old one, sample by sample."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feint.core.errors import InputError
from feint.core.result import Result
from feint.core.statistics import mcnemar
from feint.core.text import counted, percent, printable
from feint.core.threat import Threat
from feint.core.threats import BlindSpot, Physical
from feint.evaluation.runs.folder import Folder

_LEVEL = 0.05
_FLIPS, _MOST_FLIPPED = 20_000, 100
_SAME_DISTANCE = 0.01
"""Searches end about this near the smallest distance, so a smaller share says nothing about the models."""


class Change(NamedTuple):
    """One figure in both runs."""

    name: str
    old: float
    new: float
    lost: list[int]
    """The samples, by position in the data, that only the old model gets right, or on which it does better."""
    gained: list[int]
    p_value: float
    """Two-sided: from McNemar's exact test or, for scores, from flipping the signs of their differences."""
    lead: float
    """What that test is on: above zero if the new model is ahead."""
    show: Callable[[float], str]

    def direction(self, tests: int = 1) -> int:
        """1 if the new model gains beyond chance, -1 if it loses, else 0. So many `tests` share the level."""
        return 0 if self.p_value >= _LEVEL / tests else 1 if self.lead > 0 else -1

    def to_dict(self) -> dict[str, Any]:
        figures = {
            name: value if math.isfinite(value) else None for name, value in (("old", self.old), ("new", self.new))
        }
        return {"name": self.name, **figures, "lost": self.lost, "gained": self.gained, "p_value": self.p_value}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. A loss at any budget counts, since both models may be at zero at the largest."""

    samples: int
    changes: list[Change]
    """The figure with no attack, then that at each budget or, with no budget, the median distance."""
    notes: list[str]
    is_partial: bool = False
    """Whether a limit cut either run short, so that only the samples that both completed are compared."""
    is_reliable: bool = True
    """As `Result.is_reliable`, for the new run. If False, its search may have missed a loss."""

    @property
    def worse(self) -> bool:
        """Whether the new model loses beyond chance, at some budget or with no attack."""
        return -1 in self._directions or self.changes[0].direction() < 0

    @property
    def better(self) -> bool:
        return 1 in self._directions and not self.worse

    @property
    def _directions(self) -> set[int]:
        robust = self.changes[1:]
        return {change.direction(len(robust)) for change in robust}

    @property
    def verdict(self) -> str:
        clean = " It does worse with no attack." if self.changes[0].direction() < 0 else ""
        clean += "" if self.is_reliable else " The new run's figure under attack is unreliable."
        if self._directions >= {-1, 1}:
            return f"The new model is less robust than the old one at some budgets, and more at others.{clean}"
        if self._directions & {-1, 1}:
            return f"The new model is {'less' if -1 in self._directions else 'more'} robust than the old one.{clean}"
        samples = counted(self.samples, "sample")
        return f"On {samples}, the new model's robustness is within chance of the old one's.{clean}"

    def to_dict(self) -> dict[str, Any]:
        changes = [change.to_dict() for change in self.changes]
        return {
            "verdict": self.verdict,
            "worse": self.worse,
            "better": self.better,
            **vars(self),
            "changes": changes,
        }

    def __repr__(self) -> str:
        width = max(len(change.name) for change in self.changes)
        lines = [
            f"  {c.name:{width}}  {c.show(c.old)} to {c.show(c.new)}: "
            f"{len(c.lost):,} lost, {len(c.gained):,} gained, p = {c.p_value:.2g}"
            for c in self.changes
        ]
        return "\n".join(map(printable, [self.verdict, *lines, *(f"  {note}" for note in self.notes)]))


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> Comparison:
    """Compare two stored runs on the same samples and threats, with a paired test at the 5% level."""
    folders = Folder.open(old), Folder.open(new)
    before, after = results = [folder.result() for folder in folders]
    if folders[0].fingerprints["data"] != folders[1].fingerprints["data"]:
        raise InputError("The runs are on different samples. Give both the same data, limit and seed.")
    threats = [", ".join(map(str, result.threats)) for result in (before, after)]
    if _allowed(before) != _allowed(after) or len(before.threats) != len(after.threats):
        raise InputError(f"The runs have different threats, {threats[0]} and {threats[1]}. Give both the same.")
    if (before.confidence is None) != (after.confidence is None):
        raise InputError("One run has statistical certificates, and the other has attacks. Compare runs of one kind.")
    phrased = not before.kind.classifies and folders[0].plan.settings.target != folders[1].plan.settings.target
    if is_partial := bool(before.cutoff or after.cutoff):
        before, after = _select_shared_samples(before, after)
    if phrased or (before.rows.target != after.rows.target).any():
        raise InputError("The runs aim for different targets. Give both the same.")
    changes = (_accuracies if before.kind.classifies else _scores)(before, after)
    if before.threats[-1].eps is None:
        changes[1:] = [_distances(before, after)]
    notes = []
    searches = [
        (
            r.settings.effort,
            r.settings.protocol,
            r.settings.suite,
            r.settings.attack,
            r.settings.parameters,
            r.confidence,
        )
        for r in (before, after)
    ]
    if searches[0] != searches[1] or before.threats[-1].levels != after.threats[-1].levels:
        notes.append("The runs searched in different ways, which may explain a difference by itself.")
    old_summary, new_summary = (result.summary for result in results)
    for name, ours, theirs in (("old", old_summary, new_summary), ("new", new_summary, old_summary)):
        # A model that only hides its gradients would pass for the better one, but for its notes.
        own = [note for note in ours.notes if note not in theirs.notes]
        notes += [f"The {name} run: {text}" for text in (*ours.warnings, *ours.doubts, *own)]
    return Comparison(before.samples, changes, notes, is_partial, results[1].is_reliable)


def _select_shared_samples(before: Result, after: Result) -> tuple[Result, Result]:
    shared, old_rows, new_rows = np.intersect1d(before.rows.index, after.rows.index, return_indices=True)
    if len(shared) == 0:
        raise InputError("The runs were cut short and have no completed sample in common. Continue them first.")
    return replace(before, rows=before.rows.select(old_rows)), replace(after, rows=after.rows.select(new_rows))


def _counted(
    result: Result, name: str, old: float, new: float, gains: np.ndarray, show: Callable[[float], str]
) -> Change:
    """A change that is judged by how many samples gain and lose."""
    lost, gained = result.rows.index[gains < 0].tolist(), result.rows.index[gains > 0].tolist()
    return Change(name, old, new, lost, gained, mcnemar(len(lost), len(gained)), len(gained) - len(lost), show)


def _columns(result: Result) -> np.ndarray:
    return np.column_stack([result.rows.clean, result.rows.robust])


def _accuracies(before: Result, after: Result) -> list[Change]:
    figure = "Robust" if before.confidence is None else "Certified"
    names = ["Clean accuracy", *(f"{figure} accuracy, {threat}" for threat in before.threats)]
    show = partial(percent, samples=before.samples)
    # A random model counts as right where it is right on most draws.
    return [
        _counted(before, name, float(was.mean()), float(now.mean()), (now > 0.5).astype(int) - (was > 0.5), show)
        for name, was, now in zip(names, _columns(before).T, _columns(after).T, strict=True)
    ]


def _scores(before: Result, after: Result) -> list[Change]:
    """The first measure with a clean value. Unless it is a mean, the test is on how much of each answer is right."""
    measures = list(before.measures.items())
    title, old = next((pair for pair in measures if not math.isnan(pair[1].clean)), measures[0])
    new = after.measures[title]
    gains = _columns(after) - _columns(before) if old.each is None or new.each is None else new.each - old.each
    names = [f"{title}, {threat}" for threat in ("clean", *before.threats)]
    figures = zip(names, [old.clean, *old.attacked], [new.clean, *new.attacked], gains.T, strict=True)
    return [
        _counted(before, name, was, now, gain, old.show)._replace(p_value=_flipped(gain), lead=float(gain.sum()))
        for name, was, now, gain in figures
    ]


def _distances(before: Result, after: Result) -> Change:
    if before.confidence is None:
        name, old, new = "Median distance", before.median_distance, after.median_distance
        was, now = (np.where(r.status == "error", 0, r.rows.distance) for r in (before, after))
    else:
        name, old, new = "Median certified radius", before.median_radius, after.median_radius
        was, now = (r.rows.proved.clip(0) for r in (before, after))
    gains = (now > was * (1 + _SAME_DISTANCE)).astype(int) - (was > now * (1 + _SAME_DISTANCE))
    return _counted(before, f"{name}, {before.threats[-1]}", old, new, gains, _distance)


def _distance(value: float) -> str:
    return f"{value:.4g}" if math.isfinite(value) else "unknown"


def _flipped(gains: np.ndarray) -> float:
    """Fisher's paired test: the chance of so large a total, if each gain were as likely to be a loss."""
    gains = gains[gains != 0]
    total = abs(gains.sum())
    if len(gains) > _MOST_FLIPPED:
        return math.erfc(total / math.sqrt(2 * np.square(gains).sum()))
    totals = np.random.default_rng(0).choice([-1.0, 1.0], (_FLIPS, len(gains))) @ gains
    return float((np.sum(np.abs(totals) >= total * (1 - 1e-9)) + 1) / (_FLIPS + 1))


def _allowed(result: Result) -> set[object]:
    """What the attacker may do, in any order, and on any grid."""
    members = {_off_grid(member) for threat in result.threats for member in threat.members}
    return members | {threat.camera for threat in result.threats if isinstance(threat, Physical)}


def _off_grid(member: Threat) -> Threat:
    if isinstance(member, BlindSpot):
        return replace(member, ball=_off_grid(member.ball), levels=None)
    return replace(member, levels=None)
