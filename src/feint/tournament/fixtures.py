"""A match as the referee schedules it."""

from dataclasses import dataclass

from feint.tournament.duel import Duel
from feint.tournament.entries import Entry
from feint.tournament.matches import Classifying, Crafting
from feint.tournament.store import label

Match = Crafting | Classifying | Duel


@dataclass(frozen=True)
class Fixture:
    match: Match
    pair: list[Entry]
    """Whom it is about. A defense labels an attack's examples without that attack."""
    given: str
    """A digest of what the match has beyond the clean images."""

    @property
    def name(self) -> str:
        """That of its files."""
        return label(self.pair)

    def __str__(self) -> str:
        return " against ".join(entry.name for entry in self.pair)
