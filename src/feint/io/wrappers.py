"""The user's own module, inside what feint has put around it to rearrange or resize inputs."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.io.card import CropFraming, Framing, Size, card_of, with_card
from feint.io.layout import Preceded, precede
from feint.io.models.hubs import Framed, frame_batch

_MAX_PIXELS = 1 << 26


def resized(net: nn.Module, size: int | Size, crop: int | Size | None = None) -> Model:
    """`net` as a model that takes images of any size, as after torchvision's `Resize(size)` and `CenterCrop(crop)`.

    `size` is the shorter side, or (height, width). With no `crop`, the shorter side gives a square.
    """
    if not isinstance(net, nn.Module):
        raise InputError(f"resized takes a module, not {net!r:.60}. Give mean and std to the job.")
    return with_framing(Model(net), size, crop)


def with_framing(model: Model, resize: int | Size | None, crop: int | Size | None) -> Model:
    """An unbound `model` behind this resize and central crop, which replace its own. Either may be None."""
    card = card_of(model)
    crop_size = _sides(resize if crop is None else crop)
    framing: Framing = CropFraming(crop_size)
    if resize is not None:
        sides = _sides(resize)
        if crop_size[0] > sides[0] or crop_size[1] > sides[1]:
            raise InputError(f"crop={crop} does not fit in resize={resize}. Give the size first, as in 256, 224.")
        interpolation = model.net.framing.interpolation if isinstance(model.net, Framed) else "bilinear"
        framing = Framing(crop_size, resize if isinstance(resize, int) else sides, interpolation)
    framed = with_card(model, replace(card, framing=framing))
    net = model.net.net if isinstance(model.net, Framed) else model.net
    framed.net = Framed(net, framing) if isinstance(net, nn.Module) else precede(partial(frame_batch, framing), net)
    return framed


def _sides(size: Any) -> Size:
    match (size, size) if isinstance(size, int) else size:
        case (int(height), int(width)) if height > 0 and width > 0 and height * width <= _MAX_PIXELS:
            return height, width
    raise InputError(
        f"A size is a number of pixels or (height, width), up to {_MAX_PIXELS:,} in all, not {size!r:.60}."
    )


def unwrapped(net: Any) -> Any:
    return unwrapped(net.net) if isinstance(net, Preceded | Framed) else net


def with_net(model: Model, net: Any) -> Model:
    """A copy of `model` that feeds `net` in place of the user's module."""
    other = copy.copy(model)
    other.net = _rewrapped(model.net, net)
    return other


def _rewrapped(outer: Any, net: Any) -> Any:
    if isinstance(outer, Preceded):
        return Preceded(outer.step, _rewrapped(outer.net, net))
    return Framed(_rewrapped(outer.net, net), outer.framing) if isinstance(outer, Framed) else net
