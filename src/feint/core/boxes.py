"""Boxes in an image, and COCO's average precision for them (Lin et al. 2014)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

THRESHOLDS = np.linspace(0.5, 0.95, 10)
"""The overlaps at which a detection counts as finding an object."""
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100


class Objects(NamedTuple):
    """What an image holds. Boxes are left, top, right and bottom, in pixels."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    """Regions of many objects: detections within them are neither right nor wrong."""

    @classmethod
    def of(cls, boxes: Any, labels: Any, crowd: Any) -> Self:
        return cls(np.asarray(boxes, float).reshape(-1, 4), np.asarray(labels, np.int64), np.asarray(crowd, bool))


class Detections(NamedTuple):
    """What a model reports in an image, most confident first."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, boxes: Any, labels: Any, scores: Any) -> Self:
        """Those that COCO scores: the first 100 of each class."""
        order = np.argsort(-np.asarray(scores, float), kind="stable")
        labels = np.asarray(labels, np.int64)
        if len(order) > _MOST_OF_A_CLASS:
            places = (np.flatnonzero(labels[order] == label)[:_MOST_OF_A_CLASS] for label in np.unique(labels))
            order = order[np.sort(np.concatenate(list(places)))]
        return cls(np.asarray(boxes, float).reshape(-1, 4)[order], labels[order], np.asarray(scores, float)[order])


def as_record(found: Objects | Detections) -> Mapping[str, list[Any]]:
    """As JSON values, which `of` takes as keywords."""
    return {name: values.tolist() for name, values in found._asdict().items()}


def overlaps(boxes: Tensor, others: Tensor, crowd: Tensor | None = None) -> Tensor:
    """Intersection over union, a row for each of `boxes`. With a crowd, it is over the box's own area."""
    first, second = boxes[:, None], others[None]
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).relu().prod(2)
    own, other = ((part[..., 2:] - part[..., :2]).prod(2) for part in (first, second))
    union = own + other - shared
    return shared / (union if crowd is None else own.where(crowd, union)).clamp_min(1e-12)


def match(found: Detections, objects: Objects) -> np.ndarray:
    """For each of `THRESHOLDS` and each detection: 1 if it is right, 0 if it is wrong, and -1 within a crowd."""
    iou = overlaps(*map(torch.from_numpy, (found.boxes, objects.boxes, objects.crowd))).numpy()
    iou = iou * (found.labels[:, None] == objects.labels)
    outcome = np.zeros((len(THRESHOLDS), len(iou)), np.int8)
    free = np.tile(~objects.crowd, (len(THRESHOLDS), 1))
    for at in np.flatnonzero((iou >= THRESHOLDS[0]).any(1)):
        close = iou[at] >= THRESHOLDS[:, None]
        hit = (close & free).any(1)
        # Of objects that tie, COCO takes the last.
        best = len(objects.labels) - 1 - (iou[at] * (close & free))[:, ::-1].argmax(1)
        free[hit, best[hit]] = False
        outcome[:, at] = np.where(hit, 1, -1 * (close & objects.crowd).any(1))
    return outcome


def average_precision(images: Iterable[tuple[Detections, Objects]]) -> np.ndarray:
    """At each of `THRESHOLDS`, the mean over the classes that have objects. NaN if none has."""
    counts, seen = Counter[int](), defaultdict[int, list[tuple[np.ndarray, np.ndarray]]](list)
    for found, objects in images:
        counts.update(objects.labels[~objects.crowd].tolist())
        outcome = match(found, objects)
        for label in set(found.labels.tolist()):
            own = found.labels == label
            seen[label].append((found.scores[own], outcome[:, own]))
    if not counts:
        return np.full(len(THRESHOLDS), np.nan)
    return np.mean([_of_class(seen[label], count) for label, count in sorted(counts.items())], 0)


def _of_class(parts: list[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    if not parts:
        return np.zeros(len(THRESHOLDS))
    scores, outcome = (np.concatenate(column, -1) for column in zip(*parts, strict=True))
    outcome = outcome[:, np.argsort(-scores, kind="stable")]
    right, judged = (outcome > 0).cumsum(1), (outcome >= 0).cumsum(1)
    precision = np.append(right / judged.clip(1), np.zeros((len(right), 1)), 1)
    best_later = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    reached = np.array([np.searchsorted(recall, _RECALLS) for recall in right / count])
    return np.take_along_axis(best_later, reached, 1).mean(1)
