"""Writing what was fitted, where the user says."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path

from torch import Tensor

from feint.core import atomic
from feint.core.errors import InputError
from feint.core.threat import Bounds
from feint.io.paths import at_home


@contextmanager
def writable(path: str | os.PathLike[str]) -> Iterator[Path]:
    """`path`, with its folder made."""
    file = at_home(path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        yield file
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}). Choose another place.") from None


def write_png(path: str | os.PathLike[str], values: Tensor, bounds: Bounds, mask: Tensor, scale: int = 1) -> None:
    """Write `values`, transparent where `mask` is false, with each pixel `scale` pixels wide."""
    from feint.io import png  # with Pillow, which a job in memory should not wait for

    if not png.is_image(values):
        raise InputError(f"A PNG file has 1 or 3 channels, not {len(values)}. Use save instead.")
    if not isinstance(scale, Integral) or scale < 1:
        raise InputError(f"The scale must be a whole number from 1 up, not {scale!r}.")
    values, mask = (part.cpu().repeat_interleave(scale, -1).repeat_interleave(scale, -2) for part in (values, mask))
    image = png.as_image(values, bounds)
    if not mask.all():
        image.putalpha(png.as_image(mask[None], (0, 1)))
    with writable(path) as name, atomic.writing(name) as file:
        image.save(file, "PNG")
