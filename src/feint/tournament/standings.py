"""The result of a tournament."""

from dataclasses import asdict, dataclass, field
from typing import Any

from feint.core.text import counted, percent, printable
from feint.tournament.entries import Track

TITLES: dict[Track, str] = {"attack": "Attacks", "targeted_attack": "Targeted attacks", "defense": "Defenses"}
Matrix = dict[str, dict[str, float]]
"""By attack, then by defense."""


@dataclass(frozen=True)
class Incident:
    """What an entry did wrong in one match."""

    track: Track
    name: str
    against: str | None
    faults: list[str]
    log: str
    """Its path inside the tournament's folder."""

    def __str__(self) -> str:
        against = "" if self.against is None else f", against {self.against},"
        return f"The {self.track.replace('_', ' ')} {self.name}{against} {'; '.join(self.faults)}."


@dataclass
class Standings:
    """The outcome of a tournament: scores, matrices and incidents."""

    rules: str
    samples: int
    eps: float | None
    queries: int | None
    scores: dict[Track, dict[str, float]] = field(default_factory=dict)
    """For `attack`, `targeted_attack` and `defense`: each entry's score, best first."""
    possible: dict[Track, int] = field(default_factory=dict)
    """Under nips2017, the highest score that an entry could have had."""
    matrices: dict[str, Matrix] = field(default_factory=dict)
    """By the name of their CSV file."""
    uncounted: dict[Track, list[str]] = field(default_factory=dict)
    """The entries that did not answer for every image, and so give their opponents no points."""
    clean_accuracy: dict[str, float] = field(default_factory=dict)
    """Each defense's, which is not part of its score."""
    seconds: dict[Track, dict[str, float]] = field(default_factory=dict)
    """Each entry's own time, over all its matches."""
    incidents: list[Incident] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    matches: int = 0
    played: int = 0
    """How many of the matches were played now. The others were stored."""

    @property
    def title(self) -> str:
        limit = f"{self.queries:,} queries each" if self.eps is None else f"Linf {round(self.eps * 255)}/255"
        return f"NIPS {self.rules[4:]} rules, {counted(self.samples, 'image')}, {limit}"

    def places(self, track: Track) -> list[tuple[int, str, float]]:
        """Each entry's rank, name and score. Equal scores share a rank."""
        scores = list(self.scores[track].values())
        return [(scores.index(score) + 1, name, score) for name, score in self.scores[track].items()]

    def figure(self, score: float) -> str:
        return f"{score:.3f}" if self.eps is None else f"{score:,}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [self.title]
        for track in filter(self.scores.__getitem__, TITLES):
            scale = f"of {self.possible[track]:,}" if self.possible else "median L2 distance"
            lines.append(f"{TITLES[track]} ({scale})")
            width = max(map(len, self.scores[track]))
            for rank, name, score in self.places(track):
                clean = self.clean_accuracy.get(name) if track == "defense" else None
                remark = "" if clean is None else f"  clean {percent(clean, self.samples)}"
                remark += "  incomplete" * (name in self.uncounted[track])
                lines.append(f"  {rank:>2}  {name:<{width}}  {self.figure(score):>7}{remark}")
        first = {(incident.track, incident.name): incident for incident in reversed(self.incidents)}
        lines += [f"{incident} See {incident.log}" for incident in reversed(first.values())]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines.append(f"Matches: {self.played:,} played, {self.matches - self.played:,} stored earlier")
        return "\n".join(map(printable, lines))
