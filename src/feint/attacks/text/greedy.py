"""Changing the words one at a time, the most promising first."""

from collections.abc import Iterable, Sequence

from feint.attacks.text.draft import Draft, Move, Search

_KEENNESS = 12


def screened(draft: Draft, moves: Sequence[Move], context: int) -> Search[list[Move]]:
    """The allowed `moves`, in the order of the harm that each does to its word with `context` words on either side.

    Such a fragment costs a small part of a pass over the whole text. Equals come in random order.
    """
    allowed = [move for move in dict.fromkeys(moves) if draft.affords(move)]
    allowed = [allowed[i] for i in draft.random.permutation(len(allowed))]
    hints = dict(zip(allowed, (yield from draft.hints(allowed, context)), strict=True))
    return sorted(allowed, key=lambda move: -hints[move])


def sweep(draft: Draft, steps: Iterable[Search[bool]], patience: int) -> Search[None]:
    """Take `steps` until the budget is spent and `patience` of them in a row gain nothing: more, if a break is near."""
    misses = 0
    for step in steps:
        misses = 0 if (yield from step) else misses + (draft.room <= 0)
        if misses >= patience * (1 + _KEENNESS * draft.progress):
            return
