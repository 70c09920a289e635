"""A broken sample as three small pictures: the input, the change, and the result."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from feint.core.gallery import Exhibit
from feint.core.result import Result
from feint.core.text import printable
from feint.core.threat import Bounds
from feint.core.union import Union
from feint.io.png import as_image, is_image
from feint.report.drawing import COLOURS

_SIDE = 224
_LEAST_SIDE = 8
"""An array with a shorter side is taken for a few signals, not for a picture."""
_MOST_BARS = 48

Pictures = tuple[Image.Image, Image.Image, Image.Image]


@dataclass(frozen=True)
class Triple:
    name: str
    images: Pictures
    captions: tuple[str, str, str]
    """The label, how much the change is magnified, and the model's answer."""
    distance: str


def triples(result: Result) -> list[Triple]:
    return [_triple(result, exhibit) for exhibit in result.gallery]


def pictures(clean: Tensor, changed: Tensor, bounds: Bounds) -> tuple[Pictures, float]:
    """One sample of any shape as the input, the change and the result; and how much the change is magnified."""
    clean, changed = _visible(clean.double(), changed.double())
    change = changed - clean
    peak = float(change.abs().max()) or 1.0
    if clean.ndim == 1:
        both = torch.cat([clean, changed])
        draw, (low, high) = _plot, (min(float(both.min()), 0), max(float(both.max()), 0))
    else:
        draw, (low, high) = _picture, bounds
    images = draw(clean, (low, high)), draw(change, (-peak, peak)), draw(changed, (low, high))
    return images, (high - low) / (2 * peak)


def _triple(result: Result, exhibit: Exhibit) -> Triple:
    rows, subject, row, (low, high) = result.rows, result.subject, exhibit.row, result.settings.bounds
    images, gain = pictures(exhibit.clean, exhibit.adversarial, (low, high))
    return Triple(
        printable(subject.sample_names[row]) if subject.sample_names else f"Sample {rows.index[row]}",
        images,
        (
            printable(subject.class_name(exhibit.label)),
            f"x {gain:,.0f}" if gain >= 10 else f"x {gain:.2g}",
            printable(subject.class_name(int(rows.adversarial_prediction[row]))),
        ),
        _distance(result, exhibit),
    )


def _distance(result: Result, exhibit: Exhibit) -> str:
    """In a union, the size of the change in the member that it fits best."""
    if change := str(result.rows.change[exhibit.row]):
        return printable(change)
    threat, size = result.threats[-1].digital, result.rows.distance[exhibit.row]
    if isinstance(threat, Union):
        moved = (exhibit.adversarial.double() - exhibit.clean.double())[None]
        threat = min(threat.members, key=lambda member: float(member.size(moved)) / member.radius)
        size *= threat.radius
    return f"{threat.norm} {size:.4g}"


def _visible(clean: Tensor, adversarial: Tensor) -> tuple[Tensor, Tensor]:
    """An image or a series to draw. Of more channels or slices than fit, it is the one that changed most."""
    flat = clean.ndim < 2 or min(clean.shape[-2:]) < _LEAST_SIDE
    if is_image(clean) and min(clean.shape[1:]) > 1:
        return clean, adversarial
    if clean.ndim < 2 or (flat and clean.numel() <= _MOST_BARS):
        return clean.flatten(), adversarial.flatten()
    shape = clean.shape[-1:] if flat else (1, *clean.shape[-2:])
    clean, adversarial = clean.reshape(-1, *shape), adversarial.reshape(-1, *shape)
    most = (adversarial - clean).flatten(1).norm(dim=1).argmax()
    return clean[most], adversarial[most]


def _picture(x: Tensor, bounds: Bounds) -> Image.Image:
    image = as_image(x, bounds)
    # Averaging would wash out the fine pattern that a perturbation consists of.
    image.thumbnail((_SIDE, _SIDE), Image.Resampling.NEAREST)
    return image


def _plot(x: Tensor, bounds: Bounds) -> Image.Image:
    """A bar for each of a few features, or a line through many."""
    image = Image.new("RGB", (_SIDE, _SIDE), "#f1f3f5")
    pen, margin, span = ImageDraw.Draw(image), 12, bounds[1] - bounds[0] or 1.0
    inner = _SIDE - 2 * margin
    zero, *heights = (margin + inner * (bounds[1] - np.append(0, x.numpy())) / span).tolist()
    edges = np.linspace(margin, _SIDE - margin, len(heights) + 1).tolist()
    pen.line([margin, zero, _SIDE - margin, zero], "#adb5bd")
    if len(heights) > _MOST_BARS:
        pen.line(list(zip(edges[:-1], heights, strict=True)), COLOURS[0], 2)
        return image
    for left, right, height in zip(edges[:-1], edges[1:], heights, strict=True):
        pen.rectangle([left, min(zero, height), left + 0.75 * (right - left), max(zero, height)], COLOURS[0])
    return image
