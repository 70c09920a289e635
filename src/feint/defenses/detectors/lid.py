"""Local intrinsic dimensionality."""

from collections.abc import Sequence

import torch
from torch import Tensor

from feint.defenses.base import Seen
from feint.defenses.detectors.base import named
from feint.defenses.detectors.regression import Regression, squared_distances
from feint.defenses.fitted.layers import pooled, spaced
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole

_LAYERS = 6


class LID(Regression):
    """The local intrinsic dimensionality of the activations, layer by layer (Ma et al. 2018).

    It is estimated from the paper's 20 `neighbours`. The paper finds them in the sample's own minibatch, and reads
    every layer in full. Here they are among so many stored `samples`, so that an answer does not depend on its batch.
    It reads the logits and the pooled outputs of the layers in `watch`: by default, up to six hidden ones.
    """

    paper = "Ma et al. 2018"

    stored: Tensor

    def __init__(
        self,
        false_positive_rate: float = 0.05,
        watch: Sequence[str] | str | None = None,
        neighbours: int = 20,
        samples: int = 200,
    ) -> None:
        super().__init__(false_positive_rate)
        self.watch, self.neighbours = named(watch), whole(self, "neighbours", neighbours, 2)
        self.samples = whole(self, "samples", samples, self.neighbours)

    def _choose(self, hidden: list[str]) -> list[str]:
        return self.watch or spaced(hidden, _LAYERS)

    def _features(self, seen: Seen) -> list[Tensor]:
        return [pooled(output).float() for output in (*seen.activations, seen.scores)]

    def _signs(self, seen: Seen) -> Tensor:
        features, count = self._features(seen), min(self.neighbours, len(self.stored))
        stored = self.stored.split([part.shape[1] for part in features], 1)
        return torch.stack([dimension(*pair, count).log() for pair in zip(features, stored, strict=True)], 1)

    def _remember(self, lesson: Lesson) -> None:
        self._keep(
            {"stored": self._measure(lesson[: self.samples], lambda seen: torch.cat(self._features(seen), 1))[0]}
        )


def dimension(rows: Tensor, stored: Tensor, neighbours: int) -> Tensor:
    """The maximum-likelihood estimate of the dimension of `stored` around each row (Amsaleg et al. 2015)."""
    squares = squared_distances(rows, stored).topk(neighbours, largest=False).values
    logs = (squares + 1e-6 * squares[:, -1:] + 1e-20).log() / 2
    return 1 / ((logs[:, -1:] - logs).mean(1) + 1e-6)
