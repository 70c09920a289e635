"""JPEG compression and back, on the images' own device.

The entropy coding loses nothing, so it is left out. All else is libjpeg's integer arithmetic to the bit, done in
floating point types that hold those integers exactly.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.core.attack import Attack
from feint.core.precision import supports_float64
from feint.core.threat import Threat
from feint.defenses.filters.flips import LevelFlips
from feint.defenses.filters.images import Filter
from feint.defenses.settings import whole

_CACHED_PIXELS = 1 << 16
_LARGE = 56 * 56
"""Above this many pixels on a processor, libjpeg itself is faster even one image at a time."""


class JPEG(Filter):
    """The pixels that Pillow gives after saving at this `quality` and opening again (Dziugaite et al. 2016).

    Images with three channels are RGB, with colour at half the resolution. Any other channel is a grey image.
    The surrogate follows the same steps, with a slope for the rounding of each coefficient that is steepest where
    it is about to jump (after Shin and Song 2017). In L1 and L2, the rounding to 8 bits gets an attack of its own.
    """

    paper = "Dziugaite et al. 2016"

    def __init__(self, quality: int = 75) -> None:
        super().__init__()
        self.quality = whole(self, "quality", quality, 1, 100)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and x.is_cpu and x.dtype == torch.float32 and x.shape[2:].numel() > _LARGE:
            return _by_pillow(x.detach(), self.quality)
        return super().forward(x)

    def filter(self, images: Tensor) -> Tensor:
        tables, (height, width) = _tables(self.quality, images.device), images.shape[2:]
        luma, *chroma = (_decoded(plane, tables, kind) for kind, plane in enumerate(_planes(images)))
        luma = luma[..., :height, :width]
        pixels = _to_rgb(luma, _doubled(chroma[0], height, width)) if chroma else luma
        return pixels.clamp_(-128, 127).add_(128).to(images.dtype).div_(255)

    def surrogate(self, x: Tensor) -> Tensor:
        return self.pulled(x, self._pull)

    def attacks(self, threat: Threat) -> Sequence[Attack]:
        return [LevelFlips(8)]

    def _pull(self, images: Tensor, gradient: Tensor) -> Tensor:
        tables, (height, width) = _tables(self.quality, images.device), images.shape[2:]
        planes = _planes(images)
        if len(planes) == 1:
            return _through_rounding(planes[0], gradient.float(), tables, 0).to(images.dtype)
        to_ycc = tables.colours
        mixed = (to_ycc.inverse().T @ gradient.float().flatten(2)).view(gradient.shape)
        luma = _through_rounding(planes[0], mixed[:, :1], tables, 0)
        chroma = _through_rounding(planes[1], functional.avg_pool2d(mixed[:, 1:], 2, ceil_mode=True), tables, 1)
        chroma = functional.interpolate(chroma, scale_factor=2.0)[..., :height, :width]
        return (to_ycc.T @ torch.cat([luma, chroma], 1).flatten(2)).view(images.shape).to(images.dtype)


_TO_YCC = ((19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329))
"""Over 2**16."""


class _Tables(NamedTuple):
    steps: Tensor
    """The quantiser's step for luma and for chroma, shaped (2, frequency across, frequency down, 1)."""
    cosines: Tensor
    """The DCT of eight values times the square root of 8, as libjpeg's 13-bit constants make it."""
    inverse: Tensor
    colours: Tensor


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _tables(quality: int, device: torch.device) -> _Tables:
    from PIL import Image

    Image.new("RGB", (1, 1)).save(file := BytesIO(), "jpeg", quality=quality)
    stored = Image.open(file).quantization  # type: ignore[attr-defined]
    float64_device = device if supports_float64(device) else torch.device("cpu")
    steps = torch.tensor([stored[0], stored[1]], dtype=torch.float64, device=float64_device).view(2, 8, 8).mT[..., None]
    cosines = torch.stack(_loeffler(*torch.eye(8, dtype=torch.float64, device=float64_device)))
    return _Tables(steps.contiguous(), cosines, cosines.T.contiguous(), torch.tensor(_TO_YCC, device=device) / 2**16)


def _loeffler(*x: Tensor) -> list[Tensor]:
    """The DCT of Loeffler et al. 1989 with its twelve constants rounded to 13 bits."""
    c = [math.sqrt(2) * math.cos(k * math.pi / 16) for k in range(8)]

    def fixed(value: float) -> float:
        return round(value * 2**13) / 2**13

    s, d = [x[k] + x[7 - k] for k in range(4)], [x[k] - x[7 - k] for k in range(4)]
    even = (s[0] - s[3] + s[1] - s[2]) * fixed(c[6])
    odd = sum(d) * fixed(c[3])
    outer, inner = (d[0] + d[3]) * fixed(c[7] - c[3]), (d[1] + d[2]) * fixed(-c[1] - c[3])
    late, early = odd + (d[1] + d[3]) * fixed(-c[3] - c[5]), odd + (d[0] + d[2]) * fixed(c[5] - c[3])
    return [
        s[0] + s[1] + s[2] + s[3],
        d[0] * fixed(c[1] + c[3] - c[5] - c[7]) + outer + early,
        even + (s[0] - s[3]) * fixed(c[2] - c[6]),
        d[1] * fixed(c[1] + c[3] + c[5] - c[7]) + inner + late,
        s[0] - s[1] - s[2] + s[3],
        d[2] * fixed(c[1] + c[3] - c[5] + c[7]) + inner + early,
        even - (s[1] - s[2]) * fixed(c[2] + c[6]),
        d[3] * fixed(c[3] + c[5] - c[1] - c[7]) + outer + late,
    ]


def _by_pillow(images: Tensor, quality: int) -> Tensor:
    """Pillow's own steps cost more than libjpeg's, so a cacheful of images makes one tall picture on both ways."""
    from PIL import Image

    mode, output = "RGB" if images.shape[1] == 3 else "L", torch.empty(images.shape, dtype=images.dtype, device="cpu")
    (height, width), count = images.shape[2:], max(1, _CACHED_PIXELS // images.shape[2:].numel())
    parts = (t.reshape(-1, len(mode), height, width).split(count) for t in (images, output))
    for part, target in zip(*parts, strict=True):
        planes = torch.mul(part, 255, out=target).round_().clamp_(0, 255).numpy().swapaxes(0, 1)
        size = width, len(part) * height
        bands = [Image.frombuffer("L", size, plane, "raw", "L", 0, 1) for plane in planes.astype(np.uint8, order="C")]
        tall = Image.merge(mode, bands)
        for top in range(0, size[1], height):
            picture = tall if len(part) == 1 else tall.crop((0, top, width, top + height))
            picture.frombytes(picture.tobytes("jpeg", mode, quality), "jpeg", mode, "")
            if picture is not tall:
                tall.paste(picture, (0, top))
        for band, plane in zip(mode, planes, strict=True):
            pixels = np.frombuffer(tall.tobytes("raw", band), np.uint8)
            np.divide(pixels.reshape(plane.shape), np.float32(255), out=plane)
    return output


def _planes(images: Tensor) -> list[Tensor]:
    """Luma and, for colour images, chroma: centred on zero, and extended to whole blocks."""
    pixels = images.mul(255).round_().float().clamp_(0, 255)
    if images.shape[1] != 3:
        return [_extended(pixels.sub_(128), 8, 8)]
    red, green, blue = pixels.unbind(1)
    luma, chroma = torch.empty_like(pixels[:, :1]), torch.empty_like(pixels[:, 1:])
    offsets = (0.5 - 128, 0.5 - 2**-16, 0.5 - 2**-16)
    for plane, (r, g, b), offset in zip((luma[:, 0], *chroma.unbind(1)), _TO_YCC, offsets, strict=True):
        torch.add(red.new_full((), offset), red, alpha=r / 2**16, out=plane)
        plane.add_(green, alpha=g / 2**16).add_(blue, alpha=b / 2**16).floor_()
    chroma = _extended(chroma, 2, 16)
    pairs = chroma[..., ::2, :] + chroma[..., 1::2, :]
    halved = (pairs[..., ::2] + pairs[..., 1::2]).add_(_alternating(1, 2, pairs.shape[3] // 2, images.device))
    return [_extended(luma, 8, 8), _extended(halved.mul_(0.25).floor_(), 8, 8)]


def _decoded(plane: Tensor, tables: _Tables, kind: int) -> Tensor:
    """A plane after its coefficients are rounded. Each pass of libjpeg's transforms rounds too."""
    steps, cosines, inverse = tables.steps[kind], tables.cosines, tables.inverse
    values = _rounded((4 * cosines) @ _blocks(plane.to(cosines.device), torch.float64).flatten(1)).view(8, 8, -1)
    values = _rounded((cosines / 4) @ values)
    values = values.mul_((1 + 1e-9) / 8 / steps).round_()  # a tie goes away from zero
    values = _rounded((4 * inverse * steps.mT) @ values)
    values = _rounded((inverse / 32) @ values.flatten(1))
    return _unblocked(values, plane).to(plane.device).clamp_(-128, 127)


def _through_rounding(plane: Tensor, gradient: Tensor, tables: _Tables, kind: int) -> Tensor:
    """The gradient with respect to a plane, from that with respect to the top left of the decoded one."""
    cosines, (height, width) = tables.cosines.float().to(gradient.device) / math.sqrt(8), gradient.shape[2:]
    gradient = functional.pad(gradient, (0, plane.shape[3] - width, 0, plane.shape[2] - height))
    levels, gradient = (cosines @ (cosines @ _blocks(p, p.dtype).flatten(1)).view(8, 8, -1) for p in (plane, gradient))
    steps = tables.steps[kind].float().to(gradient.device)
    levels /= steps
    # The slope falls with the power 1.5 of one plus the distance to the jump, in grey levels, and averages 1.
    nearness = levels.sub_(levels.round()).abs_().mul_(-steps).add_(steps / 2 + 1).rsqrt_()
    gradient *= nearness.pow_(3).mul_(steps / 4 / (1 - (1 + steps / 2).rsqrt()))
    return _unblocked(cosines.T @ (cosines.T @ gradient).flatten(1), plane)[..., :height, :width]


def _doubled(chroma: Tensor, height: int, width: int) -> Tensor:
    """Chroma at the size of the image. libjpeg interpolates, except in the narrowest images."""
    chroma = chroma[..., : (height + 1) // 2, : (width + 1) // 2]
    chroma = functional.interpolate(chroma, scale_factor=2.0, mode="bilinear" if width > 4 else "nearest")
    return chroma.add_(_alternating(8 / 16, 7 / 16, chroma.shape[3], chroma.device)).floor_()[..., :height, :width]


def _to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    base, (blue, red) = luma[:, 0] + 0.5, chroma.unbind(1)
    pixels = luma.new_empty(len(luma), 3, *luma.shape[2:])
    torch.add(base, red, alpha=91881 / 2**16, out=pixels[:, 0])
    torch.add(base, red, alpha=-46802 / 2**16, out=pixels[:, 1]).add_(blue, alpha=-22554 / 2**16)
    torch.add(base, blue, alpha=116130 / 2**16, out=pixels[:, 2])
    return pixels.floor_()


def _blocks(plane: Tensor, dtype: torch.dtype) -> Tensor:
    """Shaped (column, row, block), so that each pass of a transform is one wide product."""
    blocks = plane.reshape(-1, 8, plane.shape[3] // 8, 8).permute(3, 1, 0, 2)
    return blocks.to(dtype, memory_format=torch.contiguous_format, copy=True).view(8, 8, -1)


def _unblocked(values: Tensor, like: Tensor) -> Tensor:
    blocks = values.view(8, 8, -1, like.shape[3] // 8).permute(2, 1, 3, 0)
    return blocks.to(like.dtype, memory_format=torch.contiguous_format, copy=True).view(like.shape)


def _extended(plane: Tensor, down: int, across: int) -> Tensor:
    """With its last row and column repeated, up to a multiple of these."""
    below, right = -plane.shape[2] % down, -plane.shape[3] % across
    return functional.pad(plane, (0, right, 0, below), "replicate") if below or right else plane


def _rounded(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_()


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _alternating(even: float, odd: float, size: int, device: torch.device) -> Tensor:
    return torch.tensor([even, odd], dtype=torch.float32, device=device).repeat(size // 2)
