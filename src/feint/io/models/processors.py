"""The preprocessing of a Hugging Face image processor, derived from its settings and verified against its output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.errors import InputError
from feint.io.card import CropFraming, FloorCropFraming, FloorFraming, Framing, Size
from feint.io.readers.images import frame_image

# Landscape, portrait, and smaller than any model's input. Odd sides reveal how a crop is rounded.
_PROBE_SIZES = ((375, 503), (517, 342), (29, 23))
# In grey levels. Resizing kernels differ by rounding; a shift of one pixel changes a probe by several levels.
_MAX_MEAN_ERROR = 1.0


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` are for RGB pixels in [0, 1]. The channels are reversed after them if `is_bgr`."""

    framing: Framing | None
    mean: list[float]
    std: list[float]
    is_bgr: bool


def derive_preprocessing(processor: Any, channel_count: int, name: str) -> Preprocessing:
    """What `processor` does to images, or an InputError if no resize, central crop and normalization reproduce it."""
    mode = "L" if channel_count == 1 else "RGB"
    # Processors scale in many ways, so mean and std are read from what this one does to plain colours.
    black, white, red = (_process(processor, Image.new(mode, (640, 640), c)) for c in ("black", "white", "red"))
    offset, scale = black.mean((1, 2)), (white - black).mean((1, 2))
    mean, std = (torch.stack([-offset, torch.ones_like(offset)]) / scale).round(decimals=6).tolist()
    is_bgr = bool((red - black).mean((1, 2)).argmax() != 0)
    probes = [_make_probe(size, mode) for size in _PROBE_SIZES]
    pixels = [(_process(processor, probe) - offset[:, None, None]) / scale[:, None, None] * 255 for probe in probes]
    pixels = [image.flip(0) if is_bgr else image for image in pixels]
    for framing in _list_framings(processor, (black.shape[1], black.shape[2])):
        if all(_reproduces(framing, probe, expected) for probe, expected in zip(probes, pixels, strict=True)):
            return Preprocessing(framing, mean[::-1] if is_bgr else mean, std[::-1] if is_bgr else std, is_bgr)
    raise InputError(
        f"The {type(processor).__name__} of hf:{name} does more than resize, crop centrally and normalize, such as "
        "padding.\nLoad the network in a file.py, and give it images that are preprocessed, with mean and std."
    )


def make_timm_framing(config: Mapping[str, Any]) -> Framing:
    height, width = config["input_size"][1:]
    rows, columns = (int(side / config["crop_pct"]) for side in (height, width))
    resize = (rows, columns) if config["crop_mode"] == "squash" or rows != columns else rows
    return Framing((height, width), resize, config["interpolation"])


def _list_framings(processor: Any, size: Size) -> Iterator[Framing | None]:
    """The framings that the settings of `processor` could mean, for outputs of `size`."""
    if hasattr(processor, "data_config"):
        yield make_timm_framing(processor.data_config)
        return
    yield from (None, FloorCropFraming(size), CropFraming(size))
    interpolation = Image.Resampling(int(getattr(processor, "resample", None) or 0)).name.lower()
    sizes = getattr(processor, "size", None) or {}
    resizes: list[int | Size] = [size]
    if shortest := sizes.get("shortest_edge"):
        # ConvNeXt's processor divides by crop_pct, and LeViT's by 224 / 256.
        resizes += [shortest, int(shortest / (getattr(processor, "crop_pct", None) or 224 / 256))]
    elif sizes.get("height"):
        resizes.append((sizes["height"], sizes["width"]))
    for resize in resizes:
        yield Framing(size, resize, interpolation) if resize == size else FloorFraming(size, resize, interpolation)


def _process(processor: Any, image: Image.Image) -> Tensor:
    return processor([image], return_tensors="pt")["pixel_values"][0].double()


def _make_probe(size: Size, mode: str) -> Image.Image:
    """Random colours that vary smoothly over about eight pixels."""
    cells = np.random.default_rng(0).integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
    return Image.fromarray(cells).resize(size[::-1], Image.Resampling.BILINEAR).convert(mode)


def _reproduces(framing: Framing | None, probe: Image.Image, expected: Tensor) -> bool:
    image = probe if framing is None else frame_image(probe, framing, "a probe image")
    actual = torch.tensor(np.atleast_3d(np.asarray(image))).movedim(-1, 0)
    return actual.shape == expected.shape and bool((actual - expected).abs().mean() <= _MAX_MEAN_ERROR)
