"""Images of any mode and size as 8-bit samples of one shape."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.core.errors import InputError, brief
from feint.io.card import Framing
from feint.io.source import Source

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
MAX_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SURVEYED = 64


def open_image(path: Path, upright: bool = True) -> Image.Image:
    """Decode a file, turned `upright` as its EXIF data says."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return ImageOps.exif_transpose(image) if upright else image.copy()
    except Image.DecompressionBombError:
        raise _too_large(str(path)) from None
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"Cannot read the image {path} ({brief(error)}). Replace or remove it.") from None


def image_sources(source: Source, image: Callable[[int], Image.Image], framing: Framing | None) -> Iterator[Source]:
    """`source` with its samples from `image`: in colour, or else in grey for a model that needs that.

    Colour goes first because a model may take grey as well, and the attacker would lose two channels.
    """
    if framing is not None:
        framings = [(framing, "Images were resized and cropped to the model's {} by {} pixels.")]
    else:
        spread = np.unique(np.linspace(0, source.count - 1, _SURVEYED).astype(int))
        sizes = Counter(image(position).size[::-1] for position in spread.tolist())
        note = (
            "The images differ in size, so all were resized and cropped to {} by {} pixels. "
            "For the size that the model was trained at, give --resize, or feint.io.resized(net, size)."
        )
        framings = [(Framing(size), note * (len(sizes) > 1)) for size, _ in sizes.most_common(4)]
    for frame, note in framings:
        for mode, remark in (("RGB", ""), ("L", "Images were read in grey, as the model takes them.")):
            notes = (*source.notes, note.format(*frame.size), remark)
            read = partial(_read, source, image, frame, mode)
            steps = (
                f"images decoded as {'RGB' if mode == 'RGB' else 'grey'}",
                f"{frame.describe()} if of another size",
            )
            yield replace(source, read=read, decoded=True, notes=notes, preprocessing=steps)


def _read(
    source: Source, image: Callable[[int], Image.Image], framing: Framing, mode: str, positions: np.ndarray
) -> Tensor:
    pixels = []
    for position in positions.tolist():
        where = source.describe(position)
        pixels.append(np.atleast_3d(_frame(eight_bit(image(position), where).convert(mode), framing, where)))
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


def eight_bit(image: Image.Image, where: str) -> Image.Image:
    """Pillow's own conversion would clip deep values rather than scale them."""
    if image.mode == "P":
        return image.convert("RGBA")
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image) / (1 if image.mode == "F" else 65535)
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError(f"The pixels of {where} have no known range. Save it with 8 or 16 bits.")
    return Image.fromarray((values * 255).round().astype(np.uint8))


def _frame(image: Image.Image, framing: Framing, where: str) -> np.ndarray:
    return np.asarray(image if image.size[::-1] == framing.size else frame_image(image, framing, where))


def frame_image(image: Image.Image, framing: Framing, where: str) -> Image.Image:
    height, width = framing.resized(image.height, image.width)
    if height * width > MAX_PIXELS:
        raise _too_large(where)
    top, left = framing.corner(height, width)
    image = image.resize((width, height), Image.Resampling[framing.interpolation.upper()])
    return image.crop((left, top, left + framing.size[1], top + framing.size[0]))


def _too_large(where: str) -> InputError:
    return InputError(f"{where} unpacks past the limit of {MAX_PIXELS:,} pixels. Shrink or remove it.")
