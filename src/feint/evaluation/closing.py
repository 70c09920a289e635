"""Minimal gradient attacks search in low precision where that costs no distance, and finish in full precision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.ledger import Ledger
from feint.core.norms import L0
from feint.core.oracle import Oracle
from feint.core.rows import length, spread
from feint.core.run import Found, Run, search
from feint.core.threat import Threat
from feint.twin import Views

_FINEST = 2**-10
"""The share of the range by which a typical entry must be expected to change, or bfloat16 rounds it away."""
_DRIFT = 0.05
"""A change that full precision must lengthen by more than this share was found on rounding errors."""
_DOUBT = 0.6
"""The share of a coarse twin's tolerance, about three times its noise, within which its answer is checked."""
_CLOSE = 1e-3
"""The share of its length by which a tightened change may pass the boundary."""


def close_in(
    ledger: Ledger,
    views: Views,
    threat: Threat,
    rows: Tensor,
    attack: Attack,
    run: Callable[[Oracle, Tensor], Found],
    conclude: Callable[[Tensor, Found], None],
) -> None:
    """`run` the attack on `rows` with one oracle or both, and hand what it finds to `conclude`."""
    confidence = getattr(attack, "confidence", 0)
    fast, precise = views.fast if attack.low_precision and confidence == 0 else views.precise, views.precise
    clean = ledger.wide.new_zeros(len(ledger.wide))
    clean[rows], coarse = _triage(ledger, fast, precise, rows)

    def tighten(rows: Tensor, found: Found, *, trusted: bool) -> None:
        """Scale the changes in `found` to the precise boundary. If `trusted`, they already meet the goal."""
        done = found.gain.isposinf() if threat.eps is None else found.gain > 0
        at = (found.distance.isfinite() & ~done).nonzero()[:, 0]
        if isinstance(threat, L0) or len(at) == 0:
            return
        rows, state = rows[at], {"start": found.x[at], "clean": clean[rows[at]]}
        x, goal, keys = ledger.wide[rows], ledger.goal[rows], np.zeros(len(at), np.uint64)
        tight = search(Tighten(confidence=confidence), precise, threat, x, goal, keys, state=state)
        tight.forward += found.forward[at]
        found.forward[at], tight.backward = tight.forward, found.backward[at]
        better = ((tight.distance < found.distance[at]) | (not trusted)).nonzero()[:, 0]
        found[at[better]] = tight[better]

    if coarse.any():
        # Scaling a change mends a wrong call. Where it cannot be scaled freely, every call must be right.
        free = threat.eps is None and threat.levels is None and not isinstance(threat, L0)
        first = rows[coarse]
        found = run(replace(fast, tolerance=precise.tolerance) if free else refereed(fast, precise), first)
        claimed = found.distance.clone()
        tighten(first, found, trusted=not free)
        # A failure counts only in full precision: NaN, or with no budget, finding nothing.
        failed = found.gain.isposinf() | (claimed.isinf() & free)
        found.gain.masked_fill_(failed, -torch.inf)
        conclude(first, found)
        refused = (found.gain > 0) & ledger.open()[first]
        rows = torch.cat([rows[~coarse], first[failed | refused | (found.distance > (1 + _DRIFT) * claimed)]])
    if len(rows):
        found = run(precise, rows)
        tighten(rows, found, trusted=True)
        conclude(rows, found)


def _triage(ledger: Ledger, fast: Oracle, precise: Oracle, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The gain of each clean input, and a mask of those far enough from the boundary to search on `fast`."""
    x, goal, (low, high) = ledger.wide[rows], ledger.goal[rows], fast.model.bounds
    ledger.forward[rows] += fast.draws
    if fast is precise:
        return goal.gain(fast.scores(x)).to(x.dtype), torch.zeros_like(rows, dtype=torch.bool)
    ledger.backward[rows] += fast.draws
    scores, gradient = fast.gradient(x, lambda scores, part: goal[part].gain(scores))
    gain = goal.gain(scores).to(x.dtype)
    entry = -gain / (length(gradient) * x.shape[1:].numel() ** 0.5)
    coarse = (gain < -fast.tolerance) & (entry > _FINEST * (high - low))
    # Two searches of a few rows each take longer than one.
    return gain, coarse & (coarse.all() | (len(rows) > fast.batch // 8))


def refereed(fast: Oracle, precise: Oracle) -> Oracle:
    """The gradients of `fast`, and its scores too, except where it cannot be sure which class wins."""

    def forward(x: Tensor) -> Tensor:
        scores = fast.forward(x)
        with torch.no_grad():
            first, second = scores.topk(2, 1).values.unbind(1)
            close = (first - second < _DOUBT * fast.tolerance).nonzero()[:, 0]
            if len(close) == 0:
                return scores
            error = precise.forward(x[close]) - scores[close]
        return scores.index_add(0, close, error.to(scores.dtype).masked_fill_(scores[close].isneginf(), 0))

    return replace(precise, forward=forward)


@dataclass(frozen=True)
class Tighten(Attack):
    """Scale the change to `state.start` until it only just meets the goal, by the secant method.

    `state.clean` is the goal's gain at the clean input, which need only be roughly right.
    """

    access = "scores"
    minimal = True

    steps: int = 10
    confidence: float = 0.0

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        run.threshold += self.confidence
        s.change, s.scale = vars(s).pop("start").sub_(run.x), torch.ones_like(s.clean)
        s.low, s.high = torch.zeros_like(s.scale), torch.full_like(s.scale, torch.inf)
        s.last, s.last_gain = s.low, s.clean - run.threshold
        for _ in range(self.steps):
            point = run.x.addcmul(s.change, spread(s.scale, s.change)).clamp_(*run.bounds)
            gain = run.goal.gain(run.score(point)).to(s.scale) - run.threshold
            met = gain > 0
            s.low, s.high = s.low.where(met, s.scale), s.scale.where(met, s.high)
            root = s.scale - gain * (s.scale - s.last) / (gain - s.last_gain)
            run.finish(met & ((s.scale - root).abs() < _CLOSE * s.scale) | (s.low > (1 - _CLOSE) * s.high))
            guess, top = root * (1 + _CLOSE / 2), s.high.minimum(1.2 * s.low.clamp_min(1))
            s.last, s.last_gain = s.scale, gain
            s.scale = guess.where((guess > s.low) & (guess < top), (s.low + top) / 2)
            yield
