"""A broken text beside its original, with the changed words marked."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from feint.core.gallery import Exhibit
from feint.core.result import Result
from feint.core.text import counted, printable
from feint.core.threats.wording import Words
from feint.core.words import as_text, split

_CONTEXT = 120

type Marked = list[tuple[str, bool]]
"""Stretches of a text, each with whether it changed."""


@dataclass(frozen=True)
class Rewrite:
    name: str
    distance: str
    label: str
    before: Marked
    answer: str
    after: Marked


def exhibits(result: Result) -> list[Rewrite]:
    return [_rewrite(result, exhibit) for exhibit in result.gallery]


def marked(clean: str, example: str) -> tuple[Marked, Marked]:
    """Both texts. Long stretches that they share lose their middles."""
    old, new = split(clean), split(example)
    if old[::2] == new[::2]:
        pairs = list(zip(old, new, strict=True))
    else:
        blocks = SequenceMatcher(None, old, new, autojunk=len(old) > 1000).get_opcodes()
        pairs = [("".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in blocks]
    before: Marked = []
    after: Marked = []
    shared = ""
    for first, second in [*pairs, (None, "")]:
        if first == second:
            shared += second
            continue
        shared = f"{shared[:_CONTEXT]} [\u2026] {shared[-_CONTEXT:]}" if len(shared) > 3 * _CONTEXT else shared
        for side, piece in ((before, first), (after, second)):
            side += [(printable(part), changed) for part, changed in ((shared, False), (piece, True)) if part]
        shared = ""
    return before, after


def _rewrite(result: Result, exhibit: Exhibit) -> Rewrite:
    rows, row, name = result.rows, exhibit.row, result.subject.class_name
    before, after = marked(as_text(exhibit.clean), as_text(exhibit.adversarial))
    share, distance = isinstance(result.threats[-1], Words), float(rows.distance[row])
    return Rewrite(
        f"Text {rows.index[row]}",
        f"{distance:.0%} of the words" if share else counted(int(distance), "edit"),
        printable(name(exhibit.label)),
        before,
        printable(name(rows.adversarial_prediction[row])),
        after,
    )
