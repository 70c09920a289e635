"""Finding a class's number from its name, its WordNet id or its index."""

import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec

from feint.core.errors import InputError
from feint.io.extras import require

_CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_WORDNET = re.compile(r"n\d{8}")


def look_up(names: list[str], known: Sequence[str] | None, classes: int, by_index: bool) -> list[int] | None:
    """The number of each name for a model with so many `classes`, or None if nothing tells.

    `known` is the model's own list. Without `by_index`, a name made of digits is a name like any other.
    """
    if known is not None and (numbers := match(names, known)):
        return numbers
    if by_index and all(name.isdecimal() and len(name) < 10 for name in names):
        return [int(name) for name in names]
    if len(names) == classes:
        return None
    if classes == len(_CIFAR10) and known is None:
        return match(names, _CIFAR10)
    wordnet = all(_WORDNET.match(name) for name in names)
    if classes in (1000, 1001) and (wordnet or find_spec("timm")):
        imagenet = require("timm.data", "timm").ImageNetInfo()
        if wordnet:
            numbers = match([name[:9] for name in names], imagenet.label_names())
        else:
            numbers = match(names, imagenet.label_descriptions())
        return numbers and [number + classes - 1000 for number in numbers]
    return None


def match(names: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """The place of each name in `known`, whose entries may list synonyms: "tench, Tinca tinca"."""
    exact, whole, first, other = tables = [defaultdict[str, list[int]](list) for _ in range(4)]
    for number, entry in enumerate(known):
        head, *synonyms = entry.split(",")
        exact[entry].append(number)
        whole[_plain(entry)].append(number)
        first[_plain(head)].append(number)
        for synonym in synonyms:
            other[_plain(synonym)].append(number)
    found = [exact.get(name) or next((t[_plain(name)] for t in tables[1:] if _plain(name) in t), []) for name in names]
    if not all(found):
        return None
    for name, numbers in zip(names, found, strict=True):
        if len(set(numbers)) > 1:
            raise InputError(f"The name {name!r} fits the classes {numbers}. Use class numbers instead.")
    return [numbers[0] for numbers in found]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
