"""HotFlip."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from feint.attacks.text.base import Rewriter
from feint.attacks.text.draft import Draft, Move, Search
from feint.attacks.text.rules import slips
from feint.io.text.transformer import Slopes

_WORDS = 4
_PATIENCE = 2


@dataclass(frozen=True)
class HotFlip(Rewriter):
    """The typos and synonyms that the gradient favours (Ebrahimi et al. 2018).

    One gradient estimates the effect of every flip, insertion, deletion and swap in a word, and of each synonym that
    the threat allows. The paper's model reads characters; here a spelling counts as the mean embedding of its tokens,
    which is rougher. So in place of the paper's beam of 10, each of up to `steps` steps tries the best `candidates`, in
    the four words with the steepest gradient, on the model. `queries` is the most for one text.
    """

    uses = ("typos", "synonyms")
    paper = "Ebrahimi et al. 2018"

    steps: int = 100
    candidates: int = 10

    def rewrite(self, draft: Draft) -> Search[None]:
        rules = draft.rules
        words = [at for at in draft.words if rules.may_misspell(draft.pieces[at]) or rules.synonyms(draft.pieces[at])]
        for _ in range(self.steps if words else 0):
            if (slopes := (yield from draft.slopes())) is None:
                return
            spans = draft.spans()
            words.sort(key=lambda at: -slopes.pull(*spans[at]))
            # A changed word keeps a steep gradient, and would crowd out the rest.
            fresh = sorted(words, key=lambda at: at in draft.changes and (draft.room > 0) != rules.free)
            for start in range(0, _PATIENCE * _WORDS, _WORDS):
                flips = [_flips(draft, slopes, at, spans[at]) for at in fresh[start : start + _WORDS]]
                share = -(-self.candidates // max(len(flips), 1))
                ranked = sorted((flip for word in flips for flip in islice(word, share)), reverse=True)
                if (yield from draft.improve(move for _, move in ranked[: self.candidates])):
                    break
            else:
                return


def _flips(draft: Draft, slopes: Slopes, at: int, span: tuple[int, int]) -> Iterator[tuple[float, Move]]:
    """The allowed spellings of one word with their estimated gains, best first."""
    old = draft.pieces[at]
    options = draft.rules.synonyms(old)
    if draft.rules.may_misspell(old):
        options += slips(draft.spelling(at), draft.letters(at))
    # Many tokenizers spell a word otherwise after a space.
    space = " " * draft.pieces[at - 1].endswith(" ")
    gains = slopes.gains(*span, [space + new for new in options])
    last = None
    for i in np.argsort(-gains, kind="stable").tolist():
        # Equal gains come from the same tokens, such as those for an unknown word.
        if gains[i] != last and draft.affords((at, options[i])) and options[i] != draft.changes.get(at):
            last = gains[i]
            yield float(last), (at, options[i])
