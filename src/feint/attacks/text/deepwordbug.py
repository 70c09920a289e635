"""DeepWordBug."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from feint.attacks.text.base import Rewriter
from feint.attacks.text.draft import Draft, Move, Search
from feint.attacks.text.greedy import screened, sweep
from feint.attacks.text.rules import slip
from feint.core.numbers import check_number

_LEAPS = 8


@dataclass(frozen=True)
class DeepWordBug(Rewriter):
    """Typos in the words that matter most, found by queries alone (Gao et al. 2018).

    Each word in turn gets the best of the paper's four typos, drawn at random, as in TextAttack's recipe. Unlike
    there, the words are ranked, and the first round's typos chosen, by what the model makes of each word alone, and
    one query may spend an eighth of the budget that is left. There are up to `rounds` rounds. Once the budget is spent,
    a typo may take the place of a weaker one, until `patience` words in a row gain nothing, or more as a break comes
    near. `queries` is the most for one text, single words included.
    """

    access = "labels"
    uses = ("typos",)
    paper = "Gao et al. 2018"

    rounds: int = 3
    patience: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "patience", 1, whole=True)

    def rewrite(self, draft: Draft) -> Search[None]:
        def typos(at: int) -> list[Move]:
            return [(at, slip(draft.spelling(at), kind, draft.letters(at), draft.random)) for kind in range(4)]

        def first_round(waiting: Iterator[int]) -> Iterator[Search[bool]]:
            while group := list(islice(waiting, 1 + int(min(draft.room, len(words))) // _LEAPS)):
                yield misspell(group)

        def misspell(group: list[int]) -> Search[bool]:
            ranked = yield from screened(draft, [typo for at in group for typo in typos(at)], 0)
            return (yield from draft.leap(dict(reversed(ranked))))

        words = [at for at in draft.words if draft.rules.may_misspell(draft.pieces[at])]
        words = draft.random.permutation(words).tolist()
        weights = dict(zip(words, (yield from draft.hints([(at, ".") for at in words], 0)), strict=True))
        words.sort(key=lambda at: -weights[at])
        yield from sweep(draft, first_round(iter(words)), self.patience)
        for _ in range(1, self.rounds):
            yield from sweep(draft, (draft.improve(typos(at)) for at in words), self.patience)
