"""Chooses how to ask a detector or a segmenter for gradients, by rule and never by the clock."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from feint.attacks.scenes.goals import SceneGoal, Targets
from feint.core import hardware
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.once import once
from feint.core.oracle import Oracle
from feint.io.scenes.viewer import Viewer
from feint.twin.layered import Layered, Layers
from feint.twin.singularities import InteriorGradient, create_corners
from feint.twin.tape import Forward
from feint.twin.unmasked import Unmasked

_NUDGE = 4 / 255
_HEAVY = 1 << 20  # with fewer entries in a pass, casts cost more than low precision saves
_UNMASKED = "The search passed gradients straight through where the model rounds, clamps or cuts them."
_NO_GRADIENT = (
    "The model's scores have no gradient with respect to the image, and detectors and segmenters are attacked only "
    "through gradients.\nKeep its whole pass in PyTorch, without detach, NumPy or integer casts."
)


class _Study(NamedTuple):
    forwards: list[Forward]
    """From the fastest to the most faithful."""
    columns: int
    entries: int
    pixels: int
    """Of the image whose pass wrote so many `entries`, and gave so many `columns`."""
    notes: list[str]


class Ways:
    """`probes` are the first few images, each with its goal. Use it while the model is borrowed."""

    def __init__(self, viewer: Viewer, scores: Forward, probes: Sequence[tuple[Tensor, SceneGoal]]) -> None:
        self.model, self._viewer, self._scores, self._probes = viewer.model, viewer, scores, probes

    @property
    def notes(self) -> list[str]:
        return self._study.notes

    def oracles(self, shape: torch.Size) -> list[Oracle]:
        """For images of this shape, from the fastest to the most faithful."""
        study, pixels = self._study, shape[1:].numel()
        room = 1 << 22 if self.model.device.type == "cpu" else 1 << 29
        # A larger image may cost more. A smaller one need not cost less, since many models resize.
        batch = min(max(room // (study.entries * -(-pixels // study.pixels)), 1), 256)
        columns = study.columns if self._viewer.detects else self._viewer.classes * pixels
        return [Oracle(self.model, forward, batch, columns) for forward in study.forwards]

    @cached_property
    @once
    def _study(self) -> _Study:
        hardware.keep_freed_memory()
        layers, x, goal, scores = self._choose_probe()
        study = _Study([self._scores], scores.shape[1], max(layers.entries, 32 * x.numel()), x[0, 0].numel(), [])
        trial = partial(self._gradient, x, goal)
        if not (self._viewer.hosted or self._viewer.detects) and self._is_singular(x):
            forward = partial(_recovered, self._scores)
            return study._replace(forwards=[InteriorGradient(forward, self.model.bounds)])
        if not self._viewer.hosted and (unmasked := self._unmasked(x, goal, scores)) is not None:
            return study._replace(forwards=[unmasked], notes=[_UNMASKED])
        if self.model.dtype != torch.float32 or not layers.called:
            return study
        precise = partial(Layered(layers, torch.float32), self._scores)
        # The same values mean the same function, so there is no need to pay for gradients.
        if not _agree(Oracle(self.model, precise, 1, study.columns).scores(x), scores):
            return study
        study.forwards.insert(0, precise)
        if layers.entries > _HEAVY and hardware.has_bfloat16(self.model.device):
            fast = partial(Layered(layers, torch.bfloat16), self._scores)
            if _alike(trial(fast), trial(precise)) > 0.9:
                study.forwards.insert(0, fast)
        return study

    def _choose_probe(self) -> tuple[Layers, Tensor, SceneGoal, Tensor]:
        """The first image in which the model gets something right, or else the last."""
        for image, goal in self._probes:
            layers, x = Layers(), image[None].to(self.model.device)
            with layers.watching():
                scores = Oracle(self.model, self._scores, 1, goal.columns(self._viewer.classes)).scores(x)
            if goal.gain(scores) < 0:
                break
        return layers, x, goal, scores

    def _is_singular(self, x: Tensor) -> bool:
        """Whether a segmenter has finite scores and no finite gradient at a corner of the input space."""
        corner = create_corners(x, self.model.bounds)
        scores, gradient = Oracle(self.model, self._scores, 1, 1).gradient(corner, lambda scores, _: scores.sum(1))
        return bool(scores.isfinite().all() and not gradient.isfinite().all())

    def _unmasked(self, x: Tensor, goal: SceneGoal, scores: Tensor) -> Forward | None:
        """A way through the user's model with gradients where it hides them, if that does more harm."""
        unmasked: Forward = partial(_recovered, self._scores)
        own, recovered = (self._gradient(x, goal, forward) for forward in (self._scores, unmasked))
        if not own.any():
            if goal.gain(scores) < 0 and goal.total(scores, _present) > 0 and not recovered.any():
                raise InputError(_NO_GRADIENT)
            return unmasked
        if _alike(own, recovered) > 0.999:
            return None
        low, high = self.model.bounds
        oracle = Oracle(self.model, self._scores, 1, scores.shape[1])
        moved = (x.add(gradient.sign(), alpha=_NUDGE * (high - low)).clamp(low, high) for gradient in (own, recovered))
        before, after = (goal.total(oracle.scores(point), _harm) for point in moved)
        return unmasked if after > before else None

    def _gradient(self, x: Tensor, goal: SceneGoal, forward: Forward) -> Tensor:
        oracle = Oracle(self.model, forward, 1, 1)
        return oracle.gradient(x, lambda scores, _: goal.total(scores, _harm))[1].nan_to_num(0, 0, 0)


def _recovered(scores: Forward, x: Tensor) -> Tensor:
    inner = Model(scores)
    inner.device, inner.dtype, inner.classes = x.device, x.dtype, 1
    return Unmasked(inner)(x).view(len(x), -1)


def _harm(targets: Targets) -> Tensor:
    return -targets.lead * targets.weights


def _present(targets: Targets) -> Tensor:
    return targets.weights * (targets.lead != 0)


def _alike(first: Tensor, second: Tensor) -> float:
    return float(cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-30))


def _agree(twin: Tensor, own: Tensor) -> bool:
    """Sorted, since detections that all but tie may swap places."""
    if twin.shape != own.shape:
        return False
    return bool((twin.sort().values - own.sort().values).norm() <= 1e-3 * own.norm())
