"""A local search over whole sets of changes, for the texts that no greedy attack breaks.

It keeps drawing changes, mostly in the places where earlier ones did harm, and lets each take the place of the
weakest. When that stalls, it starts again from a part of the best set.
"""

from collections.abc import Sequence

import numpy as np

from feint.attacks.text.draft import Draft, Move, Search
from feint.attacks.text.greedy import screened
from feint.attacks.text.rules import slip

_DRAWN, _TRIED, _RECALLED, _REMEMBERED = 18, 3, 3, 24
_PATIENCE = 3
_IDLE_ROUNDS = 30
_MARKS = " .,!?'-"


def exchange(draft: Draft, foreign: Sequence[str]) -> Search[None]:
    """`foreign` are words that point to other classes, to put in where any edit is allowed."""
    rules, random = draft.rules, draft.random
    synonyms = {at: rules.synonyms(draft.pieces[at]) for at in draft.words}
    places = [at for at in draft.places if rules.free or synonyms.get(at) or _takes_typos(draft, at)]
    foreign = [word for word in foreign if len(word) <= draft.allowance]

    def draw(at: int) -> Move:
        piece, chance = draft.spelling(at), random.random()
        if synonyms.get(at) and (chance < 0.4 or not _takes_typos(draft, at)):
            return at, synonyms[at][random.integers(len(synonyms[at]))]
        if foreign and chance < 0.3:
            word = foreign[random.integers(len(foreign))]
            return at, word if at % 2 else f" {word}{piece}" if at else f"{piece}{word} "
        if rules.free and chance > 0.95:
            return at, ""
        letters = _MARKS if rules.free and chance > 0.8 else draft.letters(at)
        return at, slip(piece, random.choice(4, p=[0.45, 0.1, 0.35, 0.1]), letters, random)

    draft.margin, draft.changes = draft.best
    stalled = idle = 0
    while places and idle < _IDLE_ROUNDS:
        before, changed = draft.forward, len(draft.changes)
        known = sorted(draft.gains, key=draft.gains.__getitem__, reverse=True)[:_REMEMBERED]
        moves = [known[i] for i in random.permutation(len(known))[:_RECALLED]]
        drawn = [draw(at) for at in random.choice(places, _DRAWN, p=_weights(draft, places)).tolist()]
        # Some go unscreened, for the models on which a fragment says nothing of the whole.
        moves += drawn[:_TRIED] + (yield from screened(draft, drawn[_TRIED:], 1))[:_TRIED]
        stalled = 0 if (yield from draft.improve(moves)) else stalled + (len(draft.changes) <= changed)
        if stalled >= _PATIENCE and draft.changes:
            kept = list(draft.best[1].items())
            kept = [kept[i] for i in random.permutation(len(kept))[1 + random.integers(2) :]]
            draft.changes, stalled = dict(kept), 0
            (draft.margin,) = yield from draft.attempt([draft.changes])
        idle = idle + 1 if draft.forward == before else 0


def _takes_typos(draft: Draft, at: int) -> bool:
    return at % 2 == 1 and draft.rules.may_misspell(draft.pieces[at])


def _weights(draft: Draft, places: list[int]) -> np.ndarray:
    """Two thirds go by the most that a change there has gained, and the rest to all, with less between the words."""
    most = dict.fromkeys(places, 0.0)
    for (at, _), gain in draft.gains.items():
        most[at] = max(most[at], gain)
    harm, even = np.array(list(most.values())), np.array([1 if at % 2 else 0.25 for at in places])
    weights = even / even.sum() + 2 * harm / (harm.sum() or 1)
    return weights / weights.sum()
