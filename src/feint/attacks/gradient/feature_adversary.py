"""Feature adversaries."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradient.aim import aim_of, take_aim
from feint.core.attack import Attack
from feint.core.errors import InputError, brief
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.rows import length
from feint.core.run import Run


@dataclass(frozen=True)
class FeatureAdversary(Attack):
    """Moves the output of `layer` towards its output for a guide input (Sabour et al. 2016).

    `layer` is a name from the module's `named_modules()`; with none, it matches the scores, less their mean.
    `guides` is a .npy file of inputs, images with channels first: one for all, or one for each sample of the data.
    With none, a sample's guide is the nearest sample of its shard that the model puts in a wanted class, and
    a sample that has no such guide follows cross-entropy.

    Every sample takes all the steps, and its example is the iterate nearest to the guide's features among
    those that meet the goal. In place of the paper's L-BFGS-B it takes steepest steps, which fall linearly
    from `step_size`: by default 5 eps / steps, but at least eps / 5.
    """

    needs_start = True
    paper = "Sabour et al. 2016"

    layer: str | int | None = None
    guides: str | None = None
    steps: int = 100
    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.guides, str | os.PathLike | None):
            raise InputError(f"{self.name}'s guides must be the path of a .npy file, not {self.guides!r:.60}.")
        if self.guides is not None:
            object.__setattr__(self, "guides", os.fspath(self.guides))

    @property
    def watched(self) -> str | None:
        return None if self.layer is None else str(self.layer)

    def starts(self, index: np.ndarray, x: Tensor) -> Tensor | None:
        if self.guides is None:
            return None
        try:
            guides = np.lib.format.open_memmap(self.guides, mode="r")
        except (OSError, ValueError) as error:
            raise InputError(f"The guides in {self.guides} cannot be read ({brief(error)}).") from None
        if guides.shape[1:] != x.shape[1:] or guides.dtype.kind != "f" or 1 != len(guides) <= index.max():
            raise InputError(
                f"{self.guides} holds {guides.dtype} shaped {guides.shape}. It needs floating-point inputs shaped "
                f"{tuple(x.shape[1:])}: one, or one for each sample."
            )
        return torch.from_numpy(guides[index % len(guides)].astype(np.float64)).to(x)

    def search(self, run: Run) -> Iterator[None]:
        s, step_size = run.state, self.step_size or run.eps * max(5 / self.steps, 0.2)
        guides = vars(s).pop("start", run.x)
        s.guided, s.point, s.distance = length(guides - run.x) > 0, run.x, run.x.new_zeros(len(run))
        s.wanted = None

        def note(features: Tensor, scores: Tensor, goal: Goal) -> Tensor:
            if s.wanted is None:
                s.wanted = features.new_zeros(len(run), features.shape[1])
            s.wanted[aim_of(goal)] = features.detach()
            return features.sum(1)

        def nearness(features: Tensor, scores: Tensor, goal: Goal) -> Tensor:
            rows = aim_of(goal)
            distance, guided = length(features - s.wanted[rows]), s.guided[rows]
            s.distance[rows] = distance.detach().to(s.distance.dtype) * guided
            # Leaving out the scores spares the backward pass the layers after this one.
            return -distance if guided.all() else (-distance).where(guided, cross_entropy(scores, goal))

        # Only a loss is told which rows a pass held, so reading the guides costs a gradient.
        scores, _ = self._gradient(run, guides, note, probe=True)
        if not scores.amax(1).isfinite().all():
            raise InputError(
                f"{self.name} got no features for its guides. The model must accept them, and the layer must run "
                "in its forward pass and return a tensor with a row for each sample."
            )
        run.merit = lambda scores, goal: (-s.distance.log1p()).where(s.guided, goal.gain(scores))
        for left in range(self.steps, -1, -1):
            _, gradient = self._gradient(run, s.point, nearness)
            s.point = run.project(s.point.add(run.threat.steepest(gradient), alpha=step_size * left / self.steps))
            yield

    def _gradient(
        self, run: Run, x: Tensor, loss: Callable[[Tensor, Tensor, Goal], Tensor], probe: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`run.gradient` for a loss of the features too, whose goal aims at each row's place in `run`."""

        def features(scores: Tensor) -> Tensor:
            return _centred(scores) if self.layer is None else latest[0].to(scores.dtype)

        take_aim(run, torch.arange(len(run), device=x.device))
        with run.watching(self.watched) as latest:
            return run.gradient(x, lambda scores, goal: loss(features(scores), scores, goal), probe=probe)


def _centred(scores: Tensor) -> Tensor:
    """The scores less their mean, with zero for classes that the model rules out."""
    possible = ~scores.isneginf()
    mean = scores.where(possible, 0).sum(1, keepdim=True) / possible.sum(1, keepdim=True)
    return (scores - mean).where(possible, 0)
