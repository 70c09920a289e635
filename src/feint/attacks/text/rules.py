"""The changes that a threat allows in one piece of a text, and what each costs."""

import math
import string
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from feint.core.opposites import has_synonyms, is_literal
from feint.core.threats.wording import Edits, Words
from feint.core.words import edit_distance, words
from feint.io.text.lexicon import Lexicon

_MOST_NEIGHBOURS = 200
_MOST_LETTERS = 64
_LONGEST_WORD = 24


class Rules:
    """For the `texts` of one shard. With no `lexicon` there are no synonyms."""

    def __init__(self, threat: Words | Edits, lexicon: Lexicon | None, texts: Sequence[str]) -> None:
        self.threat, self._lexicon = threat, lexicon
        self.free = isinstance(threat, Edits)
        """Whether any change is allowed, between the words too, at the price of its characters."""
        self.typos = not isinstance(threat, Words) or threat.typos
        self.cost = lru_cache(maxsize=1 << 16)(self._cost)
        """What it takes from the allowance to put `new` for `old`: infinity if it is not allowed."""
        self._near: dict[str, list[str]] = {}
        if lexicon is not None and isinstance(threat, Words):
            plain = (word.lower() for text in texts for word in words(text) if has_synonyms(word))
            self._near = lexicon.neighbours(plain, threat.similarity, _MOST_NEIGHBOURS)

    def allowance(self, count: int) -> float:
        """The budget of a text with so many words."""
        return self.threat.most(count) if isinstance(self.threat, Words) else self.threat.radius

    def may_misspell(self, word: str) -> bool:
        return self.free or (self.typos and not is_literal(word))

    def synonyms(self, word: str) -> list[str]:
        """Nearest first, in the letter case of `word`."""
        recase = str.upper if word.isupper() and len(word) > 1 else str.capitalize if word[:1].isupper() else str
        return [new for new in map(recase, self._near.get(word.lower(), ())) if self.cost(word, new) < math.inf]

    def _cost(self, old: str, new: str) -> float:
        if not isinstance(self.threat, Words):
            return edit_distance(old, new)
        similar = self._lexicon.similarity if self._lexicon else lambda old, new: -1
        return 1 if self.threat.allows(old, new, similar) else math.inf


def alphabet(piece: str, characters: str) -> str:
    """The letters for typos in `piece`: a to z or, for another script, those of it among `characters`."""
    script = _script(piece[0]) if piece[:1].isalpha() else "LATIN"
    return string.ascii_lowercase if script == "LATIN" else _letters(script, characters)


def slip(piece: str, kind: int, letters: str, random: np.random.Generator) -> str:
    """A random typo. The kinds 0 to 3 replace, delete, insert and swap."""
    letter = letters[random.integers(len(letters))] if letters else ""
    at = int(random.integers(max(len(piece) + (0, 0, 1, -1)[kind], 1)))
    middle, skipped = ((letter, 1), ("", 1), (letter, 0), (piece[at : at + 2][::-1], 2))[kind]
    return piece[:at] + middle + piece[at + skipped :]


def slips(piece: str, letters: str) -> list[str]:
    """Every typo, or in a very long word those near its start."""
    found = []
    for at in range(min(len(piece), _LONGEST_WORD) + 1):
        head, tail = piece[:at], piece[at:]
        found += [head + tail[1:], head + tail[:2][::-1] + tail[2:]]
        found += [head + letter + rest for letter in letters for rest in (tail, tail[1:])]
    return [typo for typo in dict.fromkeys(found) if typo != piece]


@lru_cache(maxsize=1 << 10)
def _letters(script: str, characters: str) -> str:
    return "".join([letter for letter in characters if _script(letter) == script][:_MOST_LETTERS])


def _script(character: str) -> str:
    return unicodedata.name(character, "?").split()[0]
