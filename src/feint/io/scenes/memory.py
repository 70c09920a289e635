"""Images with boxes or masks, as objects: `(images, targets)`, or a data set of such pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from feint.core.boxes import Objects
from feint.core.errors import InputError, brief
from feint.core.seeding import seeded
from feint.core.segments import VOID
from feint.io.prepare import choose
from feint.io.scenes import is_boxes, is_pair
from feint.io.scenes.album import Album
from feint.io.source import as_array, as_tensor

_USUAL_VOID = 255


class Memory(Album):
    origin = "the data"

    def __init__(self, data: Any, limit: int | None, seed: int) -> None:
        if is_pair(data):
            images, targets = data
            if len(images) != len(targets):
                raise InputError(f"There are {len(images)} images and {len(targets)} targets. Give one for each.")
            self.index, self.stacked = choose(len(images), self.origin, limit, seed), hasattr(images, "shape")
            pairs = [(images[position], targets[position]) for position in self.index.tolist()]
        else:
            self.index = choose(len(data), self.origin, limit, seed)
            # Read once, since a random transform would give other pairs the next time.
            with seeded(data, seed=seed):
                pairs = [data[position] for position in self.index.tolist()]
        self._images, self._targets = zip(*pairs, strict=True)
        self._boxed, self.decoded = is_boxes(self._targets[0]), isinstance(self._images[0], Image.Image)
        self._names: Sequence[str] | None = None
        self._classes = 0
        if not self.decoded:
            shape = np.shape(self._images[0])
            self.layout = "flat" if len(shape) == 2 else "last" if shape[-1] <= 4 < shape[0] else "first"

    def image(self, row: int) -> Tensor:
        if self.decoded:
            return self.pixels(self._images[row], row)
        x = as_tensor(self._images[row])
        x = x[None] if self.layout == "flat" else x.movedim(-1, 0) if self.layout == "last" else x
        if x.ndim != 3 or not x.numel():
            raise InputError(f"An image is shaped (channels, height, width), and {self.describe(row)} is {x.shape}.")
        return x

    def bind(self, names: Sequence[str] | None, classes: int | None) -> Sequence[str] | None:
        if self._boxed and classes is not None:
            raise InputError(
                "The model's output is a segmenter's, and the data has boxes. Give a map of classes for each image.\n"
                "If it is a detector's raw head, decode it into a dict of boxes, labels and scores for each image."
            )
        if not self._boxed and classes is None:
            raise InputError("The model is a detector, and the data has masks. Give dicts of boxes and labels.")
        if classes == 2 and _are_black_and_white(self._targets):
            raise InputError(
                f"The masks hold {_USUAL_VOID} and no 1, and {_USUAL_VOID} marks pixels to leave out. "
                "If it is the second class, give mask > 0. If not, give -1 in its place."
            )
        self._names, self._classes = names, classes or 0
        return names

    def objects(self, row: int) -> Objects:
        target, where = self._targets[row], self.describe(row)
        try:
            objects = annotated(target) if isinstance(target, list) else _from_dict(target)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The target of {where} needs boxes shaped (N, 4) and labels ({brief(error)}).") from None
        if not objects.labels.shape == objects.crowd.shape == (len(objects.boxes),):
            raise InputError(f"The target of {where} needs one label for each of its {len(objects.boxes)} boxes.")
        if not (objects.boxes[:, 2:] >= objects.boxes[:, :2]).all() or not np.isfinite(objects.boxes).all():
            raise InputError(f"A box of {where} ends before it starts. Give left, top, right and bottom, in pixels.")
        return objects

    def mask(self, row: int, size: Sequence[int]) -> np.ndarray:
        mask, where = as_array(self._targets[row]), self.describe(row)
        if mask.shape not in (tuple(size), (1, *size), (*size, 1)):
            raise InputError(
                f"The mask of {where} is shaped {mask.shape}. Give a class for each pixel, shaped {tuple(size)}."
            )
        if mask.dtype.kind not in "biu" and (mask != mask.round()).any():
            raise InputError(f"The mask of {where} holds fractions. Give class numbers, and do not scale them.")
        mask = mask.astype(np.int64).reshape(size)
        mask[(mask < 0) | (mask == _USUAL_VOID) & (self._classes <= _USUAL_VOID)] = VOID
        if mask.max() >= self._classes:
            raise InputError(
                f"The mask of {where} has class {mask.max()}, and the model has {self._classes} classes. "
                f"Number them from 0, with {_USUAL_VOID} or -1 for pixels to leave out."
            )
        return mask

    def annotations(self, row: int, size: Sequence[int]) -> list[dict[str, Any]]:
        if self._boxed:
            columns = zip(*(column.tolist() for column in self.objects(row)), strict=True)
            return [_entry(box, label, crowd) for box, label, crowd in columns]
        mask = self.mask(row, size)
        return [_region(mask == label, label) for label in np.unique(mask[mask != VOID]).tolist()]

    def categories(self) -> list[dict[str, Any]]:
        used = {label for row in range(len(self.index) * self._boxed) for label in self.objects(row).labels.tolist()}
        names = dict(enumerate(self._names or ()))
        return [{"id": label, "name": names.get(label, str(label))} for label in sorted({*used, *range(self._classes)})]


def annotated(entries: list[Any]) -> Objects:
    """The objects in COCO's annotations, labelled by the ids of their categories."""
    objects = Objects.of(
        [entry["bbox"] for entry in entries],
        [entry["category_id"] for entry in entries],
        [int(entry.get("iscrowd") or 0) for entry in entries],
    )
    objects.boxes[:, 2:] += objects.boxes[:, :2]
    return objects


def _are_black_and_white(masks: Sequence[Any]) -> bool:
    """Read as they stand, their objects would not be scored, and the model would be judged on the background alone."""
    return not any((as_array(m) == 1).any() for m in masks) and any((as_array(m) == _USUAL_VOID).any() for m in masks)


def _from_dict(target: Any) -> Objects:
    if (form := getattr(getattr(target["boxes"], "format", None), "name", "XYXY")) != "XYXY":
        raise ValueError(f"they are {form}, and not XYXY")
    labels = as_array(target["labels"])
    return Objects.of(as_array(target["boxes"]), labels, as_array(target.get("iscrowd", np.zeros(labels.shape))))


def _entry(box: Sequence[float], label: int, crowd: bool) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    return {"category_id": label, "bbox": [*box[:2], width, height], "area": width * height, "iscrowd": int(crowd)}


def _region(inside: np.ndarray, label: int) -> dict[str, Any]:
    rows, columns = inside.nonzero()
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()
    turns = np.flatnonzero(np.diff(inside.ravel("F"), prepend=False))
    runs = {"size": list(inside.shape), "counts": np.diff(turns, prepend=0, append=inside.size).tolist()}
    return _entry(box, label, False) | {"area": len(rows), "segmentation": runs}
