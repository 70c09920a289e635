"""Small experiments that show how a model behaves."""

import math
import pickle
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.norms import L0
from feint.core.oracle import Oracle, out_of_memory
from feint.core.random import Random
from feint.core.rows import choose
from feint.core.threat import Threat
from feint.twin.singularities import InteriorGradient, create_corners
from feint.twin.tape import Forward

AGREEMENT = 0.9
"""What a whole gradient reaches with ease, and one that misses a branch of the model does not."""
_REPEATS, _DIRECTIONS = 30, 8
_NOISE_SCALES = (0.1 / 255, 2 / 255, 8 / 255)  # the larger ones see across rounding


@dataclass
class Trial:
    """One gradient at the probe's inputs."""

    scores: Tensor
    gradient: Tensor


class Probe:
    """Samples on which the model works. Every second row has noise on it, unless the model fails on that."""

    def __init__(self, model: Model, origin: Tensor, goal: Goal, threat: Threat) -> None:
        self.model, self.origin, self.goal = model, origin, goal
        widest = threat.diameter(origin[0].numel(), model.bounds)
        # With no budget, look at a typical one.
        typical = math.ceil(widest / 60) if isinstance(threat, L0) else widest / 30
        self.threat = type(threat)(min(threat.radius, math.ceil(widest)) if threat.eps else typical)
        self._is_singular = False
        self._region = self.threat.region(origin, model.bounds)
        self.x = origin.clone()
        noise = Random(np.arange(len(origin)), origin.device, origin.dtype).signs(*origin.shape[1:])
        noisy = self._step(origin, noise, 1)[1::2]
        self.x[1::2] = choose(Oracle.exact(model).scores(noisy).amax(1).isfinite(), noisy, origin[1::2])

    def under(self, threat: Threat) -> Probe:
        """The same samples under another threat."""
        return self if threat == self.threat else Probe(self.model, self.origin, self.goal, threat)

    def trial(self, forward: Forward, x: Tensor | None = None) -> Trial | None:
        """The scores and the margin's gradient, on the same draws each time; None if there is no gradient."""
        x = self.x if x is None else x
        trial = self._differentiate(self.avoid_singularities(forward), x)
        if trial is not None and not self._is_singular and (singular_count := _count_singular_entries(trial)):
            retry = self._differentiate(InteriorGradient(forward, self.model.bounds), x)
            if retry is not None and _count_singular_entries(retry) < singular_count:
                self._is_singular, trial = True, retry
        if trial is None:
            return None
        trial.gradient = trial.gradient.nan_to_num(0, 0, 0)
        return trial if trial.gradient.any() else None

    def check_bounds(self, forward: Forward) -> None:
        """Detect a singularity at the bounds, which an attack reaches even if no sample of the probe does."""
        if not self._is_singular:
            self.trial(forward, create_corners(self.x, self.model.bounds))

    def avoid_singularities(self, forward: Forward) -> Forward:
        """`forward` itself, unless a trial has found gradients that are finite only in the interior of the bounds."""
        if self._is_singular and not isinstance(forward, InteriorGradient):
            return InteriorGradient(forward, self.model.bounds)
        return forward

    def _differentiate(self, forward: Forward, x: Tensor) -> Trial | None:
        x = x.detach().requires_grad_()
        try:
            with self.model.borrowed():
                scores = forward(x)
                (gradient,) = torch.autograd.grad(self.goal.gain(scores).sum(), x)
        except Exception as error:  # whatever else the cause, this is no way to a gradient
            if out_of_memory(error):
                raise
            return None
        self.model.cost.backward += len(x)
        return Trial(scores.detach(), gradient)

    def attacked(self, trial: Trial) -> Tensor:
        """The clean inputs after one full step along the trial's gradient."""
        return self._step(self.origin, trial.gradient, 1)

    def reach(self, forward: Forward, trial: Trial) -> Tensor:
        """The best gain of each row in a short attack."""
        x, best = self.x, self.goal.gain(trial.scores)
        for step_size in (1, 0.5, 0.25):
            x = self._step(x, trial.gradient, step_size)
            trial = self.trial(forward, x) or trial
            best = best.fmax(self.goal.gain(trial.scores))
        return best

    def is_random(self, forward: Forward, first: Tensor, tolerance: float) -> bool:
        """Whether `forward`, which gave the scores `first`, ever gives others."""
        if self.model.random:
            return True
        with torch.no_grad():
            before = _generator_states(self.x.device)
            for repeat in range(_REPEATS):
                if ((forward(self.x) - first).abs() > tolerance).any():
                    return True
                # A model that draws random numbers may act on them only now and then. One with a generator
                # of its own cannot be seen to draw, so it gets as many tries as its size allows.
                if repeat >= len(self.x) // 4 and _generator_states(self.x.device) == before:
                    break
        return False

    def agreement(self, forward: Forward) -> float:
        """How well the gradient predicts the changes that noise makes: a correlation, at its best scale."""
        (low, high), repeats = self.model.bounds, max(2, _DIRECTIONS // len(self.x))
        rows = torch.arange(len(self.x), device=self.x.device).repeat(repeats)
        draws = Random(np.arange(len(rows)) + len(rows), self.x.device, self.x.dtype)
        # Flat backgrounds sit exactly on the kinks of a ReLU, so step off them.
        x = self.x.lerp(low + (high - low) * draws.uniform(*self.x.shape[1:])[: len(self.x)].abs_(), 0.02)
        noise, trial = draws.signs(*self.x.shape[1:]), self.trial(forward, x)
        if trial is None:
            return 0
        oracle, best = Oracle(self.model, forward, len(x), trial.scores.shape[1]), -1.0
        rivals = self.goal.leads(trial.scores).argmax(1, keepdim=True)[rows]
        for scale in _NOISE_SCALES:
            ends = [x[rows].add(noise, alpha=way * scale * (high - low)).clamp_(low, high) for way in (1, -1)]
            up, down = (self.goal[rows].leads(oracle.scores(end)).gather(1, rivals)[:, 0] for end in ends)
            predicted = ((ends[0] - ends[1]) * trial.gradient[rows]).flatten(1).sum(1)
            best = max(best, float(cosine_similarity((up - down).nan_to_num_(0, 0, 0), predicted, dim=0, eps=1e-30)))
            if best > AGREEMENT:
                break
        return best

    def _step(self, x: Tensor, direction: Tensor, share: float) -> Tensor:
        return self.threat.advance(x, direction, share, self._region, self.model.bounds)


def _count_singular_entries(trial: Trial) -> int:
    """The number of NaN or infinite gradient entries, in the rows on which the model does not fail."""
    return int((~trial.gradient[trial.scores.amax(1).isfinite()].isfinite()).sum())


def _generator_states(device: torch.device) -> tuple[object, ...]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return *(state.numpy().tobytes() for state in states), pickle.dumps(np.random.get_state()), random.getstate()
