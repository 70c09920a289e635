"""A model's votes on noisy copies of some samples."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from feint.core.oracle import Oracle
from feint.core.precision import widened
from feint.core.progress import Progress
from feint.core.random import Random, derive

_PROBES, _REPEATS = 16, 32


def varies(ask: Callable[[Tensor], Tensor], x: Tensor, sigma: float) -> bool:
    """Whether a model gives other scores when it is asked again about the same noisy copies of `x`.

    Such a model may make one random choice for a whole batch, so votes from one pass would not be independent.
    """
    x = x[torch.arange(_PROBES, device=x.device) % len(x)]
    with torch.no_grad():
        noisy = x + sigma * torch.randn_like(x)
        first = ask(noisy)
        return not all(torch.allclose(ask(noisy), first, 1e-4, 1e-5, equal_nan=True) for _ in range(_REPEATS))


class Ballot:
    """Drawing noise can cost as much as a small model's pass, so the samples share it, each under its own fixed signs.

    A sample's draws are still independent Gaussians, which is all that its certificate needs. They are not clipped.
    On a `random` model, no pass holds two draws for one sample. If `oracle` is an optimized forward, the `original`
    model decides the draws whose two best scores are within its tolerance.
    """

    def __init__(
        self,
        oracle: Oracle,
        x: Tensor,
        keys: np.ndarray,
        sigma: float,
        progress: Progress,
        *,
        random: bool,
        original: Oracle | None = None,
    ) -> None:
        self._original = original
        self._oracle, self._copies, self._progress = oracle, 1 if random else oracle.batch, progress
        self._x = widened(x)
        self._scales = sigma * Random(keys, x.device, self._x.dtype).signs(*x.shape[1:])
        # The key itself seeds the generators that a random model draws from, and its noise would repeat this.
        self._generator = torch.Generator(x.device).manual_seed(int(derive(keys[:1], "smoothing")[0]))
        self.draws = np.zeros(len(x), int)
        self.failed = np.zeros(len(x), bool)
        """Where the model gave NaN or raised on a draw."""

    def votes(self, rows: np.ndarray, draws: int) -> np.ndarray:
        """Each class's count in so many fresh draws, for each of `rows`."""
        x, void = self._x, self._oracle.columns
        counts = torch.zeros(len(x), void + 1, dtype=torch.long, device=x.device)
        for start in range(0, draws, self._copies):
            self._progress(f"{draws:,} draws for {len(rows):,} of {len(x):,}", start / draws)
            noise = x.new_empty(min(self._copies, draws - start), *x.shape[1:]).normal_(generator=self._generator)
            if len(sound := rows[~self.failed[rows]]) == 0:
                break
            for part in torch.from_numpy(sound).to(x.device)[:, None].split(max(self._oracle.batch // len(noise), 1)):
                best = self._compute_scores(torch.addcmul(x[part], self._scales[part], noise).flatten(0, 1)).max(1)
                answers = best.indices.where(best.values.isfinite(), void).view(len(part), -1)
                counts.index_put_((part, answers), torch.ones_like(answers), accumulate=True)
            self.draws[sound] += len(noise)
            self.failed |= counts[:, void].bool().cpu().numpy()
        return counts[:, :void].cpu().numpy()[rows]

    def _compute_scores(self, x: Tensor) -> Tensor:
        scores = self._oracle.scores(x)
        if self._original is None or self._original is self._oracle:
            return scores
        best, second = scores.topk(2, 1).values.unbind(1)
        if len(close := (best - second <= self._oracle.tolerance).nonzero()[:, 0]):
            scores[close] = self._original.scores(x[close]).to(scores)
        return scores
