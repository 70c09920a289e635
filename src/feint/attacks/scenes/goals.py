"""The goal of leaving nothing right in an image, and the many small classifications that an image comes to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.core.boxes import THRESHOLDS, Detections, Objects, average_precision, overlaps
from feint.core.goal import Goal
from feint.core.losses import Loss
from feint.core.segments import VOID

NORMS = ("Linf on scenes", "L2 on scenes", "L1 on scenes")
"""Those of an attack that needs these goals. No classifier is under them."""
ALARM = 0.5
"""The score from which a detection makes an image that has no objects wrong."""

_SLOTS = 1024
_NEAR = 0.3
_FIELDS = 7  # the box, the label, the score and its log-odds


@dataclass
class Targets:
    """Pixels or boxes, each with a class that it should not keep (Xie et al. 2017)."""

    logits: Tensor
    """Shaped (rows, classes, targets)."""
    classes: Tensor
    weights: Tensor
    """What each is worth to its image's score. They sum to 1 or less."""
    overlap: Tensor | None = None
    """For boxes, their IoU with the object."""
    rank: Tensor | None = None
    """For boxes, how far their log-odds are above those of the false detections."""
    room: Tensor | None = None
    """For pixels, as in `Mislabel`."""

    @cached_property
    def lead(self) -> Tensor:
        """Of each target's class over the nearest other."""
        return _Lead.apply(self.logits, self.classes[:, None])

    @cached_property
    def right(self) -> Tensor:
        """1 for the targets that still have their class. A box with no other class has it while it is reported."""
        return self.weights.sign() * (1 if self.lead is self.rank else self.lead.detach() >= 0)

    @property
    def worth(self) -> Tensor:
        """What the image's score loses with each target. A wrong pixel is also a false one of another class."""
        if self.room is None:
            return self.weights
        share, swelling = _balance(self.right, self.weights, self.room)
        return self.weights.addcmul(self.weights.sign(), share / (swelling * self.room))

    @cached_property
    def scale(self) -> Tensor:
        """A typical lead among the targets that are right, so that no loss depends on the units of the logits."""
        weights = self.weights * self.right
        mean = (self.lead.detach().abs() * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        return mean.where(mean > 0, 1)


def _balance(right: Tensor, weights: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """The mean share of a class that is right, and by what factor the wrong pixels swell a typical class."""
    return (right * weights).sum(1, keepdim=True), 1 + ((1 - right) * weights.sign()).sum(1, keepdim=True) / room


class _Lead(torch.autograd.Function):
    """Its gradient is written at two classes a target, where autograd would make eight passes over all of them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        others = logits.scatter(1, classes, -torch.inf)
        best = others.amax(1, keepdim=True)
        ctx.save_for_backward(others, best, classes)
        return (logits.gather(1, classes) - best)[:, 0]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        others, best, classes = ctx.saved_tensors
        rivals = (others - best).sign_().add_(1)
        return rivals.mul_(-outer[:, None] / rivals.sum(1, keepdim=True)).scatter_(1, classes, outer[:, None]), None


@dataclass(frozen=True)
class SceneGoal(Goal, ABC):
    """Its `gain` is minus the image's score, and turns positive once nothing is right."""

    def __getitem__(self, rows: Tensor | slice) -> Self:
        sliced: Any = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **sliced)

    @abstractmethod
    def total(self, scores: Tensor, loss: Callable[[Targets], Tensor]) -> Tensor:
        """For each row, the sum of what `loss` gives for each of its targets."""

    @abstractmethod
    def columns(self, classes: int) -> int:
        """A width for the scores of a model with so many classes, where it gives none."""

    def met(self, scores: Tensor) -> Tensor:
        return self.gain(scores) > 0

    def split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The image as two classes whose log-odds are its targets' mean cross-entropy, which PGD then raises."""
        entropy = self.total(scores, _cross_entropy)
        return -entropy, torch.zeros_like(entropy)[:, None]


def _cross_entropy(targets: Targets) -> Tensor:
    counted = (targets.weights > 0).float()
    entropy = functional.cross_entropy(targets.logits, targets.classes, reduction="none")
    return entropy * counted / counted.sum(1, keepdim=True).clamp_min(1)


@dataclass(frozen=True)
class Mislabel(SceneGoal):
    """For a segmenter, whose scores are its logits, flattened. `classes` has one for each pixel."""

    weights: Tensor = field(kw_only=True)
    room: Tensor = field(kw_only=True)
    """The pixels that each image would have if all its classes had the median area, shaped (rows, 1)."""

    @classmethod
    def of(cls, masks: Sequence[np.ndarray], device: torch.device) -> Self:
        """Each class in an image weighs the same, however few its pixels, as in mean IoU."""
        flat = np.stack(masks).reshape(len(masks), -1)
        weights, room = np.zeros(flat.shape, np.float32), np.ones((len(flat), 1), np.float32)
        for at, mask in enumerate(flat):
            areas = np.bincount(scored := mask[mask != VOID])
            if present := np.count_nonzero(areas):
                weights[at, mask != VOID] = 1 / (areas[scored] * present)
                room[at] = present * np.median(areas[areas > 0])
        classes, *parts = (torch.from_numpy(part).to(device) for part in (flat.clip(0), weights, room))
        return cls(classes, weights=parts[0], room=parts[1])

    def total(self, scores: Tensor, loss: Callable[[Targets], Tensor]) -> Tensor:
        return loss(Targets(self._logits(scores), self.classes, self.weights, room=self.room)).sum(1)

    def gain(self, scores: Tensor) -> Tensor:
        logits = self._logits(scores)
        behind = logits.amax(1) - logits.gather(1, self.classes[:, None])[:, 0]
        share, swelling = _balance(1 - behind.sign(), self.weights, self.room)
        # The sum lets NaN through, which `sign` would not.
        return (-share / swelling).where(share > 0, 1)[:, 0] + 0 * behind.sum(1)

    def columns(self, classes: int) -> int:
        return classes * self.classes.shape[1]

    def _logits(self, scores: Tensor) -> Tensor:
        return scores.unflatten(1, (-1, self.classes.shape[1]))


def packed(found: Mapping[str, Tensor], confidence: Tensor) -> Tensor:
    """One image's detections as a row of scores for `Miss`, with their `class_logits` if they have any."""
    columns = [found["boxes"].reshape(-1, 4), *(one[:, None] for one in (found["labels"], found["scores"], confidence))]
    columns += [found["class_logits"]] if "class_logits" in found else []
    table = torch.cat([column.to(confidence) for column in columns], 1)
    table = table[found["scores"].argsort(descending=True, stable=True)[:_SLOTS]]
    return torch.cat([table.new_tensor([len(table)]), functional.pad(table, (0, 0, 0, _SLOTS - len(table))).flatten()])


def standing(found: Detections, objects: Objects) -> tuple[float, float]:
    """An image's score, and that with a little for confidence, which decides ranks among other images."""
    top = float(np.clip(found.scores.max(initial=0), 0, 1))
    if objects.crowd.all():
        return float(top < ALARM), 1 - top
    score = float(average_precision([(found, objects)]).mean())
    iou = overlaps(torch.from_numpy(found.boxes), torch.from_numpy(objects.boxes)).numpy()
    hits = (iou >= THRESHOLDS[0]) & (found.labels[:, None] == objects.labels) & ~objects.crowd
    return score, score + 0.1 * float((hits * found.scores[:, None].clip(0, 1)).max(0, initial=0).mean())


@dataclass(frozen=True)
class Miss(SceneGoal):
    """For a detector, whose scores are `packed`. `classes` has each row's place in `objects`."""

    objects: Sequence[Objects] = field(kw_only=True)

    def total(self, scores: Tensor, loss: Callable[[Targets], Tensor]) -> Tensor:
        return torch.stack([loss(_targets(table, objects)).sum() for table, objects in self._rows(scores)])

    def gain(self, scores: Tensor) -> Tensor:
        gains = [_gain(table, objects) for table, objects in self._rows(scores.detach().cpu())]
        return scores.new_tensor(gains) + 0 * scores.sum(1)

    def columns(self, classes: int) -> int:
        return 1 + _SLOTS * _FIELDS

    def _rows(self, scores: Tensor) -> Iterator[tuple[Tensor, Objects]]:
        counts = scores[:, 0].nan_to_num(0).long().tolist()
        for row, count, place in zip(scores, counts, self.classes.tolist(), strict=True):
            yield row[1:].view(_SLOTS, -1)[:count], self.objects[place]


def _gain(table: Tensor, objects: Objects) -> float:
    if not table.isfinite().all():
        return torch.nan
    found = Detections.of(table[:, :4].numpy(), table[:, 4].numpy(), table[:, 5].numpy())
    score, margin = standing(found, objects)
    return -margin if score else 1


def _targets(table: Tensor, objects: Objects) -> Targets:
    """A target for each detection that is near an object, and has that object's class or could take it."""
    boxes, labels, confidence, logits = table[:, :4], table[:, 4].long(), table[:, 6], table[:, _FIELDS:]
    wanted = torch.from_numpy(objects.labels[~objects.crowd]).to(table.device)
    iou = overlaps(boxes, torch.from_numpy(objects.boxes[~objects.crowd]).to(boxes))
    same, near = labels[:, None] == wanted, iou.detach() >= _NEAR
    false = confidence[~(same & near).any(1)]
    floor = false.topk(min(len(false), max(len(wanted), 3))).values.mean() if len(false) else confidence[:0].sum()
    if len(wanted):
        at, of = (near & (wanted < logits.shape[1]) if logits.shape[1] else near & same).nonzero().unbind(1)
        crowding = (wanted[:, None] == wanted).sum(1) * len(wanted.unique())
        weights, overlap, rank = 1 / crowding[of], iou[at, of], confidence[at] - floor
    else:
        weights, overlap, rank = table.new_ones(1), table.new_ones(1), -floor[None]
    if len(wanted) and logits.shape[1]:
        return Targets(logits[at].T[None], wanted[of][None], weights[None], overlap[None], rank[None])
    # With no scores for other classes, a box's rival is the false detections, which would outrank it.
    pair = torch.stack([rank, torch.zeros_like(rank)])[None]
    targets = Targets(pair, torch.zeros_like(pair[:, 0]).long(), weights[None], overlap[None], rank[None])
    targets.lead = targets.rank  # type: ignore[assignment]
    return targets


def summed(loss: Callable[[Targets], Tensor]) -> Loss:
    """A loss for each target as one for each image."""

    def total(scores: Tensor, goal: Goal) -> Tensor:
        assert isinstance(goal, SceneGoal)
        return goal.total(scores, loss)

    return total
