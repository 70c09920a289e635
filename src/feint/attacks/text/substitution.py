"""Word substitution under a similarity limit."""

from dataclasses import dataclass
from itertools import count

from feint.attacks.text.base import Rewriter
from feint.attacks.text.draft import Draft, Search
from feint.attacks.text.greedy import screened, sweep
from feint.core.numbers import check_number


@dataclass(frozen=True)
class WordSubstitution(Rewriter):
    """Greedy substitution of synonyms, by queries alone (Kuleshov et al. 2018; Samanta and Mehta 2017).

    Each word has its `candidates` nearest synonyms: 15, from Kuleshov et al. The threat says what a synonym is, word by
    word. Unlike the papers, it has no language model and adds or removes no word. Substitutions are ranked by what the
    model makes of the two words alone, and are kept if they gain on the whole text. Once the budget is spent, one may
    take the place of a weaker one, until `patience` in a row gain nothing, or up to 13 times as many as a break comes
    near. `queries` is the most for one text.
    """

    access = "labels"
    norms = ("Words",)
    uses = ("synonyms",)
    paper = "Kuleshov et al. 2018; Samanta and Mehta 2017"

    candidates: int = 15
    patience: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "patience", 1, whole=True)

    def rewrite(self, draft: Draft) -> Search[None]:
        moves = [(at, new) for at in draft.words for new in draft.rules.synonyms(draft.pieces[at])[: self.candidates]]
        ranked = yield from screened(draft, moves, 0)
        # A word's synonyms tend to do alike, so each further one of them waits longer for its turn.
        counters = {at: count(1) for at in draft.words}
        turns = {move: (rank + 1) * next(counters[move[0]]) for rank, move in enumerate(ranked)}
        ranked.sort(key=turns.__getitem__)
        yield from sweep(draft, (draft.improve([move]) for move in ranked), self.patience)
