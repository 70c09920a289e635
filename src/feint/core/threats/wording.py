"""What an attacker may do to a text."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from feint.core.errors import InputError
from feint.core.kinds.base import KindThreat
from feint.core.numbers import keep_number
from feint.core.opposites import has_synonyms, is_literal, opposed
from feint.core.words import edit_distance, is_slip, is_word, split

type Similarity = Callable[[str, str], float]
"""The cosine between the vectors of two words in lower case, or -1 where one has none."""


@dataclass(frozen=True)
class Wording(KindThreat):
    """A threat to text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels is not None:
            raise InputError(f"{self.norm} changes text, which has no grid. Leave out levels.")

    @classmethod
    def parse(cls, text: str) -> list[Self]:
        budgets, *named = re.split(r"(?:^|,)\s*(\w+)=", text)
        settings = {name: _SETTINGS.get(name, str)(value) for name, value in zip(named[::2], named[1::2], strict=True)}
        if settings.keys() - cls._defaults():
            raise ValueError(text)
        return [cls(eps, **settings) for eps in (map(_budget, budgets.split(",")) if budgets else [None])]

    @classmethod
    def spell(cls, threats: Sequence[Self]) -> str | None:
        budgets = [repr(threat.eps).removesuffix(".0") for threat in threats if threat.eps is not None]
        return ",".join(budgets + threats[0]._changed())

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {field.name: field.default for field in fields(cls) if field.name not in ("eps", "levels")}

    def _changed(self) -> list[str]:
        given = {name: getattr(self, name) for name, usual in self._defaults().items() if getattr(self, name) != usual}
        return [f"{name}={'no' if value is False else value}" for name, value in given.items()]


@dataclass(frozen=True)
class Edits(Wording):
    """Any text within `eps` characters inserted, deleted or replaced: the Levenshtein distance.

    With no `eps`, `evaluate` looks for the fewest.
    """

    norm = "Edits"
    form = "edits:CHARACTERS, such as edits:5 or edits:1,2,5"
    axis = "Characters edited"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps % 1:
            raise InputError(
                f"Edits takes a whole number of characters, not {self.eps:g}. For a share of the words, use Words."
            )

    def between(self, example: str, clean: str) -> float:
        return edit_distance(example, clean)


@dataclass(frozen=True)
class Words(Wording):
    """A share `eps` of the words, rounded down, may each give way to a synonym or a typo.

    A synonym has a cosine of at least `similarity` to the word, by the vectors of `neighbours`: an encoder as
    `hf:NAME`, a file of word vectors, or "model" for the attacked model's own embeddings. A `similarity` of 1 allows
    none. A typo, if `typos` allows them, is one character inserted, deleted or replaced, or two swapped. Negations and
    numbers stay, and no word gives way to a known opposite. With no `eps`, `evaluate` looks for the smallest share.
    """

    similarity: float = field(default=0.7, kw_only=True)
    typos: bool = field(default=True, kw_only=True)
    neighbours: str = field(default="hf:sentence-transformers/paraphrase-MiniLM-L6-v2", kw_only=True)

    norm = "Words"
    form = "words:SHARE, such as words:0.2 or words:0.1,0.2, then any of ,similarity=0.7 ,typos=no ,neighbours=model"
    axis = "Share of the words changed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and self.eps > 1:
            raise InputError(f"Words takes a share from 0 to 1, such as 0.2 for 20% of the words, not {self.eps:g}.")
        keep_number(self, "similarity", 0, 1)
        if not isinstance(self.typos, bool):
            raise InputError(f"Words's typos must be True or False, not {self.typos!r:.60}.")
        if not isinstance(self.neighbours, str | os.PathLike):
            raise InputError(
                f"Words's neighbours are hf:NAME, a file of vectors or 'model', not {self.neighbours!r:.60}."
            )
        object.__setattr__(self, "neighbours", os.fspath(self.neighbours))
        if not self.typos and not self.synonyms:
            raise InputError("With no typos and a similarity of 1, no word can change. Lower the similarity.")

    def __str__(self) -> str:
        name = self.norm if self.eps is None else f"{self.norm} {100 * self.eps:g}%"
        return name + (" (synonyms)" if not self.typos else "" if self.synonyms else " (typos)")

    @property
    def synonyms(self) -> bool:
        return self.similarity < 1

    def most(self, words: int) -> int:
        """How many of so many words may change."""
        count = round(min(self.radius, 1) * words)
        return count - (count / max(words, 1) > self.radius)

    def allows(self, old: str, new: str, similar: Similarity) -> bool:
        """Whether `new` may stand for the word `old`."""
        if not is_word(new) or is_literal(old) or is_literal(new) or opposed(old, new):
            return False
        if self.typos and is_slip(old, new):
            return True
        old, new = old.lower(), new.lower()
        possible = self.synonyms and old != new and has_synonyms(old) and has_synonyms(new)
        return possible and similar(old, new) >= self.similarity

    def between(self, example: str, clean: str, similar: Similarity) -> float:
        """The share of the words that differ, or infinity if any change is not allowed."""
        before, after = split(clean), split(example)
        if before[::2] != after[::2]:
            return math.inf
        changed = [(old, new) for old, new in zip(before[1::2], after[1::2], strict=True) if old != new]
        if not all(self.allows(old, new, similar) for old, new in changed):
            return math.inf
        return len(changed) / max(len(before) // 2, 1)


def _budget(text: str) -> float:
    top, _, bottom = text.replace("%", "/100").partition("/")
    return float(top) / float(bottom or 1)


def _switch(text: str) -> bool:
    return ("no", "yes", "false", "true", "0", "1").index(text.lower()) % 2 == 1


_SETTINGS: dict[str, Callable[[str], Any]] = {"similarity": float, "typos": _switch}
