"""An image before and after the attack, with the model's boxes or masks drawn on it."""

import colorsys
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from feint.core.boxes import Detections, Objects, match
from feint.core.gallery import Exhibit
from feint.core.kinds.scenes import detects
from feint.core.result import Result
from feint.core.segments import from_sketch
from feint.core.text import printable
from feint.io.png import as_image, is_image

_SIDE = 360
_SHOWN_SCORE, _MOST_BOXES, _MOST_CLASSES = 0.5, 20, 8
_GOLDEN = 0.618033988749895


@dataclass(frozen=True)
class Box:
    place: tuple[float, float, float, float]
    """Its left, top, width and height, in percent of the image."""
    text: str
    right: bool


@dataclass(frozen=True)
class Panel:
    image: Image.Image
    caption: str
    boxes: tuple[Box, ...] = ()


@dataclass(frozen=True)
class Scene:
    name: str
    change: str
    panels: tuple[Panel, Panel, Panel]
    """The input, the change and the result."""
    key: list[tuple[str, str]]
    """The colour and the name of each class in the masks."""


def exhibits(result: Result) -> list[Scene]:
    return [_scene(result, exhibit) for exhibit in result.gallery]


def _scene(result: Result, exhibit: Exhibit) -> Scene:
    rows, subject, row, (low, high) = result.rows, result.subject, exhibit.row, result.settings.bounds
    record, change = rows.record[row], exhibit.adversarial - exhibit.clean
    answers, peak = (record["clean"], record["attacked"][-1]), float(change.abs().max()) or 1.0
    panels = []
    for x, said, score in zip(
        (exhibit.clean, exhibit.adversarial), answers, (rows.clean, rows.robust[:, -1]), strict=True
    ):
        image = _picture(x, (low, high), Image.Resampling.BILINEAR)
        if detects(subject):
            panels.append(Panel(image, f"AP {score[row]:.0%}", _boxes(result, said, record["truth"], x)))
        else:
            panels.append(Panel(_painted(image, from_sketch(said["sketch"])), f"mIoU {score[row]:.0%}"))
    # Averaging would wash out the fine pattern that a perturbation consists of.
    middle = Panel(_picture(change, (-peak, peak), Image.Resampling.NEAREST), f"x {(high - low) / (2 * peak):.3g}")
    threat = result.threats[-1]
    return Scene(
        printable(subject.sample_names[row]) if subject.sample_names else f"Image {rows.index[row]}",
        f"{threat.norm} {float(threat.size(change[None])):.4g}",
        (panels[0], middle, panels[1]),
        [] if detects(subject) else _key(result, answers),
    )


def _picture(x: Tensor, bounds: tuple[float, float], resample: Image.Resampling) -> Image.Image:
    image = as_image(x if is_image(x) else x.mean(0, keepdim=True), bounds)
    image.thumbnail((_SIDE, _SIDE), resample)
    return image


def _boxes(result: Result, said: Any, truth: Any, x: Tensor) -> tuple[Box, ...]:
    """The confident detections, and the right ones at any score, since those count towards mAP too."""
    found = Detections.of(**said)
    outcome = match(found, Objects.of(**truth))[0]
    shown = np.flatnonzero((found.scores >= _SHOWN_SCORE) | (outcome > 0))
    shown = shown[np.argsort(outcome[shown] <= 0, kind="stable")][:_MOST_BOXES]
    corners = (100 * found.boxes / np.tile([x.shape[2], x.shape[1]], 2)).clip(0, 100)
    places = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(1).tolist()
    names = (printable(result.subject.class_name(int(label))) for label in found.labels[shown[::-1]])
    return tuple(
        Box(tuple(places[at]), f"{name} {found.scores[at]:.2f}", outcome[at] != 0)
        for at, name in zip(shown[::-1], names, strict=True)
    )


def _colour(label: int) -> tuple[int, ...]:
    """Class 0 is usually the background, and is left dark."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN % 1, 0.8, label != 0))


def _painted(image: Image.Image, classes: np.ndarray) -> Image.Image:
    labels, places = np.unique(classes, return_inverse=True)
    colours = np.array([_colour(label) for label in labels.tolist()], np.uint8)[places.reshape(classes.shape)]
    return Image.blend(
        image.convert("RGB"), Image.fromarray(colours).resize(image.size, Image.Resampling.NEAREST), 0.65
    )


def _key(result: Result, answers: tuple[Any, Any]) -> list[tuple[str, str]]:
    areas = [(area, label) for said in answers for area, label in zip(said["said"], said["classes"], strict=True)]
    labels = list(dict.fromkeys(label for area, label in sorted(areas, reverse=True) if area))[:_MOST_CLASSES]
    return [
        ("#" + bytes(_colour(label)).hex(), printable(result.subject.class_name(label))) for label in sorted(labels)
    ]
