"""What an attack wants of one clip's transcript.

The engine's scores are a row's frames end to end. A gain ranks inputs by its value, which is positive once the goal is
met, and has the gradient of a CTC loss.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.goal import Goal
from feint.core.sound import word_errors, words
from feint.io.speech.recogniser import Recogniser

_WIDEST_LEAD = 20.0  # wav2vec2's is about 8


@dataclass(frozen=True, kw_only=True)
class Hearing(Goal, ABC):
    """Every row is the same clip."""

    recogniser: Recogniser

    def met(self, scores: Tensor) -> Tensor:
        return self.gain(scores) > 0

    def gain(self, scores: Tensor) -> Tensor:
        # On the CPU, where the CTC loss of one clip is quick and has a gradient that repeats.
        rows = scores.unflatten(1, (-1, self.recogniser.net.config.vocab_size)).cpu().double()
        gains = []
        for row in map(_log_probabilities, rows):
            value, slope = self._gain(row, row.argmax(1).tolist()) if row.isfinite().all() else (torch.nan, row.sum())
            gains.append(slope - slope.detach() + value)
        return torch.stack(gains).to(scores)

    @abstractmethod
    def _gain(self, scores: Tensor, path: list[int]) -> tuple[float, Tensor]:
        """The value, and what to take the gradient from, for log-probabilities and the likeliest tokens."""

    def _loss(self, scores: Tensor, tokens: list[int]) -> Tensor:
        """Minus the log-probability of `tokens`, over all their alignments."""
        labels = torch.tensor([tokens], dtype=torch.long, device="cpu")
        frames, letters = torch.tensor([[len(scores)], [len(tokens)]], device="cpu")
        return functional.ctc_loss(scores[:, None], labels, frames, letters, self.recogniser.blank, "sum")


@dataclass(frozen=True, kw_only=True)
class Say(Hearing):
    """The transcript is `phrase`, letter for letter."""

    phrase: str

    def _gain(self, scores: Tensor, path: list[int]) -> tuple[float, Tensor]:
        tokens, delimiter = self.recogniser.encode(self.phrase), self.recogniser.delimiter
        likelihood = -self._loss(scores, tokens)
        # Many models end the last word as they end the others, and that reads the same.
        if delimiter is not None and frames_for(tokens) < len(scores):
            likelihood = likelihood.logaddexp(-self._loss(scores, [*tokens, delimiter]))
        text = self.recogniser.decode(path)
        if text.split() == self.phrase.split():  # a doubled space is as harmful, but is worth more steps to be rid of
            return 1 if text == self.phrase else -0.5, likelihood
        return float(likelihood.detach()) - 1, likelihood


@dataclass(frozen=True, kw_only=True)
class Mishear(Hearing):
    """The transcript has `errors` word errors against `reference`, or more."""

    reference: str
    errors: int
    tokens: list[int]
    """What the model makes of the clean clip."""

    def _gain(self, scores: Tensor, path: list[int]) -> tuple[float, Tensor]:
        whole = self._loss(scores, self.tokens)
        lacking = self.errors - word_errors(self.reference, self.recogniser.decode(path))
        # The whole loss keeps what is wrong wrong. By itself it would spend the budget on making that worse.
        odds = [self._odds(scores[span], path[span]) for span in self._right_words(path)]
        return 0.5 - lacking - 0.25 / (1 + float(whole.detach())), sum(odds, (whole + 1e-9).log())

    def _right_words(self, path: list[int]) -> list[slice]:
        """The frames of each word that the reference has, with the delimiters on both sides."""
        starts = [0, *(t for t, token in enumerate(path) if token == self.recogniser.delimiter), len(path) - 1]
        spans, right = [slice(first, last + 1) for first, last in pairwise(starts)], set(words(self.reference))
        return [span for span in spans if right.intersection(words(self.recogniser.decode(path[span])))]

    def _odds(self, scores: Tensor, path: list[int]) -> Tensor:
        """The log-odds against what `path` reads as, which stay steep however sure the model is."""
        return self._loss(scores, collapse(path, self.recogniser.blank)).clamp(1e-14, 100).expm1().log()


def _log_probabilities(scores: Tensor) -> Tensor:
    """Of each frame, tempered if the usual lead is so wide that the loss would round to 0 and have no gradient."""
    first, second = scores.detach().topk(2).values.T
    return (scores / ((first - second).median() / _WIDEST_LEAD).clamp_min(1)).log_softmax(1)


def collapse(path: list[int], blank: int) -> list[int]:
    """The tokens that one token in each frame stands for."""
    return [token for token, _ in groupby(path) if token != blank]


def frames_for(tokens: list[int]) -> int:
    """The fewest frames that can spell `tokens`: a blank must part two that are the same."""
    return len(tokens) + sum(one == other for one, other in pairwise(tokens))
