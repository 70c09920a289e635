"""Sound as 16-bit files hold it, and the errors of a transcript."""

import re
import unicodedata

from torch import Tensor

from feint.core.words import edit_distance

FULL_SCALE = 1 << 15
"""The steps of a 16-bit file in an amplitude of 1."""
BOUNDS = (-1.0, 1 - 1 / FULL_SCALE)


def on_grid(x: Tensor) -> Tensor:
    """The nearest waveform that a 16-bit file holds exactly."""
    return (x * FULL_SCALE).round_().div_(FULL_SCALE).clamp_(*BOUNDS)


def peak(x: Tensor) -> float:
    return float(x.abs().max())


def tidy(text: str) -> str:
    """`text` with one spelling for each letter, for the apostrophe and for the space between words."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def words(text: str) -> list[str]:
    """What an error rate counts: the words, whatever their letter case and the punctuation around them."""
    text = re.sub(r"(?<!\w)'|'(?!\w)", " ", tidy(text).casefold())
    return "".join(" " if c != "'" and is_punctuation(c) else c for c in text).split()


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def word_errors(reference: str, transcript: str) -> int:
    return edit_distance(words(reference), words(transcript))
