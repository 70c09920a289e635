"""Examples as 8-bit PNG files that read back exactly."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.data import Data
from feint.core.threat import Bounds, Threat
from feint.io.values import on_grid

LEVELS = 256


def is_image(x: Tensor) -> bool:
    """Whether one sample, channels first, is a grey or colour image."""
    return x.ndim == 3 and len(x) in (1, 3)


def obstacle(data: Data, threat: Threat, bounds: Bounds) -> str | None:
    """Why examples cannot be PNG files that stay within the budget, if they cannot."""
    sample = data.read(data.index[:1])[0]
    if not is_image(sample):
        return "the samples are not images of 1 or 3 channels"
    if threat.levels not in (None, LEVELS):
        return f"the threat has a grid of {threat.levels} levels"
    if threat.radius * (LEVELS - 1) / (bounds[1] - bounds[0]) < 1 - 1e-9:
        return "the budget is under one grey level, so rounding would undo every change"
    if not on_grid(data, LEVELS, bounds):
        return "the inputs do not lie on the 8-bit grid, so rounding would change them"
    return None


def lies_on_grid(x: Tensor, levels: int, bounds: Bounds) -> bool:
    """As `on_grid`, for one sample."""
    return on_grid(Data(np.zeros(1, np.int64), lambda _: x[None], None), levels, bounds)


def as_image(x: Tensor, bounds: Bounds) -> Image.Image:
    pixels = _levels(x, bounds).round().clamp(0, LEVELS - 1).to(torch.uint8)
    return Image.fromarray(pixels.movedim(0, -1).squeeze(-1).numpy())


def file_names(index: np.ndarray, names: Sequence[str] | None) -> Iterator[str]:
    """For the samples at these positions in their source, where they may have had names."""
    digits = len(str(index.max()))
    for row, position in enumerate(index):
        # The number keeps names unique and in order, and keeps a spreadsheet from taking one for a formula.
        stem = "" if names is None else f"_{PurePath(names[row]).stem[:60]}"
        yield f"{position:0{digits}}{re.sub(r'[^A-Za-z0-9_-]', '_', stem)}.png"


def write_images(
    folder: Path, images: Iterable[tuple[Tensor, str]], data: Data, labels: np.ndarray, bounds: Bounds
) -> None:
    """One file for each sample, and a `labels.csv` that makes the folder a data set. Each image has its status."""
    folder.mkdir()
    lines = ["filename,label,status"]
    for name, (image, status), label in zip(file_names(data.index, data.names), images, labels, strict=True):
        as_image(image, bounds).save(folder / name)
        lines.append(f"{name},{label},{status}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")


def _levels(x: Tensor, bounds: Bounds) -> Tensor:
    return (x.double() - bounds[0]) * ((LEVELS - 1) / (bounds[1] - bounds[0]))
