"""How many votes to draw for one sample, and what they prove."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from statistics import NormalDist

import numpy as np

from feint.core import radii
from feint.core.errors import InputError

_CHOOSING_DRAWS = 100
"""Cohen's: these choose the class, and the test leaves them out."""
_FIRST_LOOK, _GROWTH = 128, 2
_MAX_DRAWS = 10**12
_HOPELESS = 1e-4
"""The chance, at each look, of giving up on a radius that more draws would have certified."""

Votes = Callable[[np.ndarray, int], np.ndarray]
"""For some of the samples, each class's count in so many fresh draws."""


@dataclass(frozen=True)
class Smoothing:
    """Noise of size `sigma`, and certificates that are wrong with a chance of at most `alpha`.

    The defaults are those of Cohen et al. 2019.
    """

    sigma: float
    draws: int = 100_000
    alpha: float = 0.001

    def __post_init__(self) -> None:
        if not (isinstance(self.sigma, Real) and 0 < self.sigma < math.inf):
            raise InputError(f"Smoothing needs sigma, the size of its noise, such as 0.25, not {self.sigma!r}.")
        if not (isinstance(self.alpha, Real) and 1e-12 <= self.alpha < 0.5):
            raise InputError(f"alpha is the chance of a wrong answer, such as 0.001, not {self.alpha!r}.")
        if not isinstance(self.draws, Integral) or not self._draws_for(0) <= self.draws <= _MAX_DRAWS:
            raise InputError(
                f"At alpha {self.alpha:g}, draws is a whole number from {self._draws_for(0)} to {_MAX_DRAWS:,}, "
                f"not {self.draws!r}."
            )

    def check_reach(self, radius: float) -> None:
        """Refuse an L2 radius that not even a unanimous vote would certify."""
        if radius >= (reach := self.sigma * radii.cohen(self.alpha ** (1 / self.draws))):
            more = f", or {self._draws_for(radius):,} draws or more" if radius < 5 * self.sigma else ""
            raise InputError(
                f"With sigma {self.sigma:g} and {self.draws:,} draws, smoothing certifies L2 radii below {reach:.3g}, "
                f"and the budget needs {radius:.3g}. Use a larger sigma{more}."
            )

    def certify(
        self, votes: Votes, count: int, labels: np.ndarray | None, wanted: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For `count` samples, the class with most votes, and its L2 radius: 0 to abstain.

        With `wanted` radii a sample stops once each is decided. With none it takes every draw, for the largest radius.
        One whose class is not its label needs only to be told from an abstention.
        """
        rows = np.arange(count)
        top, share = votes(rows, _CHOOSING_DRAWS).argmax(1), np.zeros(count)
        right = top == (top if labels is None else labels)

        def hits_in(rows: np.ndarray, draws: int) -> np.ndarray:
            return votes(rows, draws)[np.arange(len(rows)), top[rows]]

        share[~right] = self._sequential(hits_in, rows[~right], [0])
        if wanted:
            share[right] = self._sequential(hits_in, rows[right], [0, *wanted])
        elif right.any():
            share[right] = _least_share(hits_in(rows[right], self.draws), self.draws, self.alpha)
        return top, self.sigma * np.array([radii.cohen(value) for value in share.tolist()])

    def _sequential(self, hits_in: Votes, rows: np.ndarray, wanted: Sequence[float]) -> np.ndarray:
        """Lower bounds on the shares. The looks are fixed beforehand and divide `alpha`, so any stop is valid."""
        needed = np.array([radii.share_for(radius / self.sigma) for radius in wanted])
        hits, least, live, drawn = np.zeros(len(rows), int), np.zeros(len(rows)), np.arange(len(rows)), 0
        for look, alpha in self._looks():
            if len(live) == 0:
                break
            hits[live] += hits_in(rows[live], look - drawn)
            drawn = look
            least[live] = np.maximum(least[live], _least_share(hits[live], drawn, alpha))
            most = 1 - _least_share(drawn - hits[live], drawn, _HOPELESS)
            live = live[((least[live, None] <= needed) & (needed < most[:, None])).any(1)]
        return least

    def _looks(self) -> list[tuple[int, float]]:
        """The draws so far at each look, and its part of `alpha`.

        The last has half, and so many more draws that it is as sharp as one test of `draws` with the whole.
        Twice as many is the limit, which only an `alpha` above 0.15 meets.
        """
        quantile, half = NormalDist().inv_cdf, self.alpha / 2
        last = math.ceil(self.draws * min((quantile(half) / quantile(self.alpha)) ** 2, 2))
        early = [look for step in range(64) if (look := _FIRST_LOOK * _GROWTH**step) < last]
        return [*((look, half / len(early)) for look in early), (last, half)] if early else [(self.draws, self.alpha)]

    def _draws_for(self, radius: float) -> int:
        return math.floor(math.log(self.alpha) / math.log(radii.share_for(radius / self.sigma))) + 1


def _least_share(hits: np.ndarray, draws: int, alpha: float) -> np.ndarray:
    """Clopper and Pearson's lower bound, which is above the true share with a chance of at most `alpha`."""
    from scipy.special import betaincinv  # a job without smoothing should not wait for SciPy

    return np.where(hits > 0, betaincinv(hits, draws - hits + 1, alpha), 0)
