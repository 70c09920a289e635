"""Text as words and what lies between them, and how far apart two spellings are."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_ALONE = "\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"


@cache
def _word() -> re.Pattern[str]:
    # Python's \w leaves out combining marks, which are the vowels of many scripts.
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    run = rf"[^\W{_ALONE}](?:[^\W{_ALONE}]|[{marks}\u200c\u200d])*"
    return re.compile(rf"([{_ALONE}]|{run}(?:['\u2019-]{run})*)")


def split(text: str) -> list[str]:
    """Pieces that join to `text`: words at the odd places, and around them all else, even if that is empty."""
    return _word().split(text)


def words(text: str) -> list[str]:
    return _word().findall(text)


def is_word(text: str) -> bool:
    return _word().fullmatch(text) is not None


def edit_distance[Spelling: (str, list[str])](first: Spelling, second: Spelling) -> int:
    """Levenshtein's: the fewest letters, or words, to insert, delete or replace. After Myers (1999)."""
    short, long = sorted(_differing(first, second), key=len)
    places: dict[str, int] = {}
    for place, character in enumerate(long):
        places[character] = places.get(character, 0) | 1 << place
    full = (1 << len(long)) - 1
    rises, falls = full, 0
    for character in short:
        equal = places.get(character, 0) | falls
        level = (((equal & rises) + rises) ^ rises) | equal
        ups, downs = (falls | ~(level | rises)) << 1 | 1, (rises & level) << 1
        rises, falls = (downs | ~(level | ups)) & full, ups & level & full
    return len(short) + rises.bit_count() - falls.bit_count()


def is_slip(old: str, new: str) -> bool:
    """Whether one character was inserted, deleted or replaced, or two that adjoin were swapped."""
    old, new = _differing(old, new)
    return max(len(old), len(new)) == 1 or (len(old) == 2 and old == new[::-1])


def as_tensor(text: str) -> Tensor:
    """Its code points, which is how runs store it."""
    return torch.from_numpy(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").copy())


def as_text(points: Tensor) -> str:
    return points.numpy().astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def _differing[Spelling: (str, list[str])](first: Spelling, second: Spelling) -> tuple[Spelling, Spelling]:
    """Both without the start and the end that they share."""
    start = _count_common_prefix(first, second)
    first, second = first[start:], second[start:]
    end = _count_common_prefix(first[::-1], second[::-1])
    return first[: len(first) - end], second[: len(second) - end]
