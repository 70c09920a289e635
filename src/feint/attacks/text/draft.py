"""One text under attack: an attack's only way to the model.

A search is a generator that yields questions and is sent their answers, so that it reads as if it had the model to
itself while the questions about many texts go through in one batch.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feint.attacks.text.rules import Rules, alphabet
from feint.core.random import derive
from feint.core.words import split
from feint.io.text.transformer import Slopes

type Changes = dict[int, str]
"""The new spelling of some pieces, by their places."""
type Move = tuple[int, str]


class Score(NamedTuple):
    """Answered with each text's margin, which is below 0 where the goal seems met."""

    texts: list[str]


class Slope(NamedTuple):
    """Answered with the `Slopes` of the gain, or None."""

    text: str


class Confirm(NamedTuple):
    """Answered with whether the final check kept the text, or None if the sample is now an error."""

    text: str
    method: str
    change: str


type Search[Outcome] = Generator[Score | Slope | Confirm, Any, Outcome]

_CLOSE_CALLS = 2
_FAR_MISS = 10  # times the twin's tolerance
_LONGEST_CHANGE = 200


class _Over(Exception):
    """The goal is met, the model has failed, or the queries are spent."""


class Draft:
    """`margin` is the clean text's. One below `tolerance` may be a break."""

    def __init__(
        self, text: str, reach: tuple[int, int], rules: Rules, key: int, margin: float, tolerance: float
    ) -> None:
        self.clean, self.pieces, self.rules = text, split(text), rules
        self._characters = "".join(dict.fromkeys(text.lower()))
        ends = list(accumulate(map(len, self.pieces)))
        self.places = [at for at, end in enumerate(ends) if end >= reach[0] and end - len(self.pieces[at]) <= reach[1]]
        """The pieces that the model reads."""
        self.words = [at for at in self.places if at % 2]
        self.allowance = rules.allowance(len(self.pieces) // 2)
        self.changes: Changes = {}
        self.margin = margin
        self.best: tuple[float, Changes] = (margin, {})
        """The lowest margin within the allowance that any search has seen."""
        self.gains: dict[Move, float] = {}
        """By how much each move lowered the margin when it was last tried."""
        self.found: Changes | None = None
        self.failed = False
        self.forward = self.backward = 0
        self._key, self._tolerance, self._clean_margin = np.array([key], np.uint64), tolerance, margin
        self._known, self._checked = {hash(text): margin}, {hash(text)}
        self._method, self._limit = "", math.inf
        self.random = np.random.default_rng(key)

    def run(self, method: str, search: Search[None], queries: float) -> Search[bool]:
        """Let `search` start from the clean text, and tell whether it found an example."""
        before, self._method, self._limit = self.found, method, self.forward + queries
        self.random = np.random.default_rng(derive(self._key, method, self.forward * (before is not None)))
        self.changes, self.margin = {}, self._clean_margin
        try:
            try:
                if self.allowance > 0 and not self.failed:
                    yield from search
            except _Over:
                pass
            # The twin may have taken a break for a near miss.
            if self.found is before and not self.failed and self.best[0] < _FAR_MISS * self._tolerance:
                yield from self._confirm(self.best[1])
        except _Over:
            pass
        return self.found is not before

    def prune(self) -> Search[None]:
        """Undo each change of the example that it can do without."""
        assert self.found is not None
        self._limit = math.inf
        for at, _ in sorted(self.found.items(), key=lambda move: self.gains.get(move, 0)):
            try:
                yield from self.attempt([{place: new for place, new in self.found.items() if place != at}])
            except _Over:
                continue

    def tighten(self) -> None:
        """Allow only what is smaller than the example."""
        assert self.found is not None
        self.allowance, self.best = self.cost(self.found) - 1, (self._clean_margin, {})

    def text(self, changes: Changes) -> str:
        pieces = self.pieces.copy()
        for at, new in changes.items():
            pieces[at] = new
        return "".join(pieces)

    def cost(self, changes: Changes) -> float:
        return sum(self.rules.cost(self.pieces[at], new) for at, new in changes.items())

    @property
    def room(self) -> float:
        return self.allowance - self.cost(self.changes)

    @property
    def progress(self) -> float:
        """The share of the clean text's margin that is gone."""
        return min(1 - self.margin / self._clean_margin, 1) if self.margin < self._clean_margin > 0 else 0

    def spelling(self, at: int) -> str:
        """What a typo at this place starts from: the latest spelling, if typos may pile up."""
        return self.changes.get(at, self.pieces[at]) if self.rules.free and self.room > 0 else self.pieces[at]

    def letters(self, at: int) -> str:
        return alphabet(self.pieces[at], self._characters)

    def spans(self) -> list[tuple[int, int]]:
        """Where each piece is in the current text."""
        ends = list(accumulate(len(self.changes.get(at, piece)) for at, piece in enumerate(self.pieces)))
        return list(zip([0, *ends], ends, strict=False))

    def affords(self, move: Move) -> bool:
        return move[1] != self.pieces[move[0]] and self.cost(dict([move])) <= self.allowance

    def slopes(self) -> Search[Slopes | None]:
        self._spend(1)
        self.backward += 1
        return (yield Slope(self.text(self.changes)))

    def hints(self, moves: Sequence[Move], context: int) -> Search[list[float]]:
        """What each move gains on a fragment of the clean text. They get half the queries that are left, or else 0."""
        fragments = []
        for at, new in moves[: int(min(len(moves), (self._limit - self.forward) / 4))]:
            left, right = self.pieces[max(at - 2 * context, 0) : at], self.pieces[at + 1 : at + 1 + 2 * context]
            fragments += ["".join([*left, piece, *right]) for piece in (self.pieces[at], new)]
        margins = np.array((yield from self._margins(fragments)))
        gains = np.nan_to_num(margins[::2] - margins[1::2]).tolist()
        return gains + [0.0] * (len(moves) - len(gains))

    def attempt(self, variants: Sequence[Changes]) -> Search[list[float]]:
        """The margins of texts that are allowed. Those that may be breaks go to the final check."""
        margins = yield from self._margins([self.text(changes) for changes in variants])
        order = sorted(range(len(margins)), key=lambda i: math.inf if math.isnan(margins[i]) else margins[i])
        for i in [i for i in order if margins[i] <= self._tolerance][:_CLOSE_CALLS]:
            yield from self._confirm(variants[i])
        for i in (i for i in order if math.isnan(margins[i])):
            yield from self._confirm(variants[i])
        if order and margins[order[0]] < self.best[0]:
            self.best = margins[order[0]], variants[order[0]]
        return margins

    def improve(self, moves: Iterable[Move]) -> Search[bool]:
        """Make the move that gains most for its cost, in the place of others if it has to, and tell whether it gained.

        One that changes nothing is made too: labels, or rounded scores, may move only once several have piled up.
        """
        moves = [move for move in dict.fromkeys(moves) if self.affords(move) and move not in self.changes.items()]
        variants = [self._with(move) for move in moves]
        margins = yield from self.attempt(variants)
        spent, worth = self.cost(self.changes), {}
        for i, (move, changes, margin) in enumerate(zip(moves, variants, margins, strict=True)):
            if math.isfinite(margin):
                undone = sum(self.gains.get(old, 0) for old in self.changes.items() - changes.items())
                self.gains[move] = self.margin - margin + undone
                if margin <= self.margin:
                    worth[i] = (self.margin - margin) / max(self.cost(changes) - spent, 1)
        if not worth:
            return False
        chosen = max(worth, key=worth.__getitem__)
        self.changes, self.margin = variants[chosen], margins[chosen]
        return worth[chosen] > 0

    def leap(self, moves: Changes) -> Search[bool]:
        """As `improve`, but all of `moves` together, in one query, if there is room for them."""
        changes = self.changes | moves
        if len(moves) < 2 or self.cost(changes) > self.allowance:
            return (yield from self.improve(moves.items()))
        (margin,) = yield from self.attempt([changes])
        gain = self.margin - margin
        if gain >= 0:
            self.gains |= dict.fromkeys(moves.items(), gain / len(moves))
            self.changes, self.margin = changes, margin
        return gain > 0

    def _margins(self, texts: Sequence[str]) -> Search[list[float]]:
        """NaN where the model failed, and infinity where the queries ran out."""
        if new := [text for text in dict.fromkeys(texts) if hash(text) not in self._known]:
            new = new[: self._spend(len(new))]
            self._known.update(zip(map(hash, new), (yield Score(new)), strict=True))
        return [self._known.get(hash(text), math.inf) for text in texts]

    def _with(self, move: Move) -> Changes:
        changes = self.changes | dict([move])
        if (excess := self.cost(changes) - self.allowance) > 0:
            for at, _ in sorted(self.changes.items(), key=lambda old: self.gains.get(old, 0) / self.cost(dict([old]))):
                if at != move[0] and excess > 0:
                    excess -= self.cost({at: changes.pop(at)})
        return changes

    def _spend(self, wanted: int) -> int:
        if self.forward >= self._limit:
            raise _Over
        granted = int(min(wanted, self._limit - self.forward))
        self.forward += granted
        return granted

    def _confirm(self, changes: Changes) -> Search[None]:
        text = self.text(changes)
        if hash(text) in self._checked:
            return
        self._checked.add(hash(text))
        told = ", ".join(f"{self.pieces[at]!r} to {new!r}" for at, new in sorted(changes.items()))
        kept = yield Confirm(
            text, self._method, told if len(told) <= _LONGEST_CHANGE else told[:_LONGEST_CHANGE] + "..."
        )
        self.found, self.failed = changes if kept else self.found, kept is None
        if kept is not False:
            raise _Over
