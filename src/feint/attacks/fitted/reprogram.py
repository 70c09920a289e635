"""Making a frozen image classifier do another task."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint import io
from feint.attacks.checks import check_counts
from feint.attacks.fitted.base import Fitted
from feint.attacks.fitted.changes import Pattern
from feint.attacks.fitted.files import write_png
from feint.attacks.fitted.lesson import Batch, Lesson
from feint.attacks.fitted.scope import Scope
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.model import Model
from feint.core.norms import Linf
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.random import Random
from feint.core.threat import Threat
from feint.io.card import card_of
from feint.io.values import chunks
from feint.twin import Views

_USUAL_SIZE = 224
_MAPPED_ROWS = 256


class Program(Pattern):
    """A canvas, and for each class of the task the model's class that stands for it."""

    def __init__(self, channels: int, size: int, classes: int) -> None:
        super().__init__(torch.zeros(channels, size, size))
        self.mapping: Tensor
        self.register_buffer("mapping", torch.arange(classes))


@dataclass(frozen=True, kw_only=True)
class Reprogram(Fitted):
    """Adversarial reprogramming (Elsayed et al. 2019): a frame around small images makes the model classify them.

    The canvas has `channels`, and sides of `size`: by default the model's own, or 224. The paper takes the model's
    first classes for the task's. With `remap` they are those that already tell the task's classes apart best, after
    Tsai et al. 2020. The frame is cut to the bounds, where the paper has tanh and weight decay.
    """

    norms = ()
    paper = "Elsayed et al. 2019"
    usual_threat: ClassVar[Threat] = Linf()

    step_size: float = 0.1
    size: int | None = None
    channels: int = 3
    remap: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "size", "channels")

    @property
    def mapping(self) -> Tensor:
        """For each class of the task, the model's class that stands for it."""
        net: Any = self.learned.net
        return net.mapping

    @lock_process_state()
    def fit(  # type: ignore[override]
        self,
        model: Any,
        data: Any,
        *,
        seed: int = 0,
        limit: int | None = None,
        device: str | torch.device | None = None,
        progress: bool | Progress = False,
    ) -> Self:
        """Learn the frame on `data`, the labelled images of the new task, in place."""
        bound, samples = self.prepare(io.load_model(model, device=device), data, limit, seed, device)
        with listening(progress) as listener:
            return self.teach(bound, samples, seed, listener)

    def prepare(
        self, model: Model, data: Any, limit: int | None, seed: int, device: str | torch.device | None
    ) -> tuple[Model, Data]:
        """The model bound to canvases, and the task's images, or the reason why they do not go together."""
        side = self._side(model)

        def task(x: Tensor) -> Tensor:
            if (
                x.ndim != 4
                or x.shape[1] not in (1, self.channels)
                or not 1 < min(x.shape[2:]) <= max(x.shape[2:]) < side
            ):
                raise InputError(
                    f"Reprogram takes images of 1 or {self.channels} channels that are smaller than its canvas of "
                    f"{side} pixels. Shrink the images, or set size and channels."
                )
            return torch.zeros(len(x), dtype=torch.long)

        _, samples = io.prepare(task, data, bounds=model.bounds, limit=limit, seed=seed)
        if samples.labels is None:
            raise InputError("Reprogram needs the labels of the new task. Give labelled images.")
        try:
            with torch.inference_mode(False):
                bound = model.bind(torch.full((2, self.channels, side, side), sum(model.bounds) / 2), device=device)
        except InputError as error:
            raise InputError(
                f"{error}\nThose inputs are Reprogram's canvas. Set its size and channels to what the model takes."
            ) from error
        if (classes := int(samples.labels.max()) + 1) > (most := len(self.mapping) if self.fitted else bound.classes):
            raise InputError(f"The task has {classes} classes, and there are only {most} to stand for them.")
        if self.fitted:
            self.learned.scope.admit(Scope.of(bound, samples, self.usual_threat, None))
            if int(self.mapping.max()) >= bound.classes:
                raise InputError(
                    f"The frame was fitted on a model with more classes than {bound.classes}. Fit another."
                )
        return bound, samples

    def teach(self, model: Model, data: Data, seed: int, progress: Progress) -> Self:
        """`fit`, on what `prepare` gave."""
        assert data.labels is not None
        classes = max(int(data.labels.max()) + 1, len(data.class_names or ()), 2)
        scope = replace(Scope.of(model, data, self.usual_threat, None), canvas=(self._side(model), classes))
        with model.borrowed(seed):
            head = self.framed(self._build(scope), scope, data.read(data.index[:8]).float()).detach()
            views = Views(model, head, Linf((model.bounds[1] - model.bounds[0]) / 8))
        return self.learn(views, data, scope, seed, progress)

    def apply(self, x: Any, *, seed: int = 0) -> Tensor:
        """A canvas for each image of the task, with its channels first."""
        learned = self.learned
        with torch.inference_mode(False):
            inputs, _ = learned.scope.arrange(x)
            return self.framed(learned.net.to(inputs.device), learned.scope, inputs)

    def blank(self, x: Tensor) -> Tensor:
        """Canvases with a grey frame, for inputs as the model takes them."""
        return self.framed(self._build(self.learned.scope), self.learned.scope, x).detach()

    def read(self, scores: Tensor) -> Tensor:
        """The task's scores, from the model's on canvases."""
        return scores[:, self.mapping.to(scores.device)]

    def framed(self, net: Any, scope: Scope, x: Tensor) -> Tensor:
        canvas = net.within(scope).to(x)
        canvases = canvas.repeat(len(x), 1, 1, 1)
        canvases[(..., *_middle(canvas, scope))] = x
        return canvases

    def save_png(self, path: str | os.PathLike[str], scale: int = 1) -> None:
        """Write the frame, transparent where the task's image goes, with each pixel `scale` pixels wide."""
        net: Any = self.learned.net
        frame = net.within(scope := self.learned.scope)
        mask = torch.ones(frame.shape[1:], dtype=torch.bool)
        mask[_middle(frame, scope)] = False
        write_png(path, frame, scope.bounds, mask, scale)

    def export(self, folder: Path) -> None:
        if self.channels in (1, 3):
            self.save_png(folder / "program.png")

    def check_threat(self, threat: Any) -> Threat:
        raise InputError("Reprogram gives the model a new task, and has no threat. Call feint.reprogram(model, data).")

    def _side(self, model: Model) -> int:
        if self.fitted:
            return self.learned.scope.canvas[0]
        framing = card_of(model).framing
        return self.size or (_USUAL_SIZE if framing is None else min(framing.size))

    def _build(self, scope: Scope) -> nn.Module:
        return Program(self.channels, *scope.canvas)

    def _craft(self, net: Any, scope: Scope, x: Tensor, random: Random) -> Tensor:
        return self.framed(net, scope, x)

    def _train(self, net: Any, scope: Scope, lesson: Lesson) -> None:
        assert lesson.data.labels is not None
        rows = np.random.default_rng(0).permutation(len(lesson.data))[: max(_MAPPED_ROWS, 8 * len(net.mapping))]
        with torch.no_grad():
            parts = chunks(rows, net.values.numel())
            scores = torch.cat([lesson.answers(self.framed(net, scope, lesson.read(part))) for part in parts])
        if self.remap:
            net.mapping.copy_(_matched(scores.nan_to_num(0, 0, 0).cpu(), lesson.data.labels[rows], len(net.mapping)))
        lesson.scale_by(scores[:, net.mapping])
        labels = torch.tensor(lesson.data.labels, device=lesson.device)

        def right(scores: Tensor, goal: Goal) -> Tensor:
            return cross_entropy(scores[:, net.mapping], goal)

        def loss(batch: Batch) -> Tensor:
            return lesson.push(self.framed(net, scope, batch.x), batch, right, Goal(labels[batch.rows], True))

        lesson.run(net.parameters(), self._pace, loss)


def _middle(canvas: Tensor, scope: Scope) -> tuple[slice, ...]:
    sides = zip(canvas.shape[1:], scope.shape[1:], strict=True)
    return tuple(slice((outer - inner) // 2, (outer + inner) // 2) for outer, inner in sides)


def _matched(scores: Tensor, labels: np.ndarray, classes: int) -> Tensor:
    """For each class a column of its own, greedily: the one that stands highest above its mean on that class."""
    members = functional.one_hot(torch.tensor(labels), classes).to(scores)
    merit = members.T @ (scores - scores.mean(0)) / members.sum(0).clamp_min(1)[:, None]
    mapping = torch.zeros(classes, dtype=torch.long)
    for _ in range(classes):
        label, column = divmod(int(merit.argmax()), merit.shape[1])
        mapping[label], merit[label], merit[:, column] = column, -torch.inf, -torch.inf
    return mapping
