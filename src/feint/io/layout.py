"""Finding the order of axes in which a model takes the samples.

Attacks see images with their channels first, whatever the user stores and whatever the model takes.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.outputs import AmbiguousOutputError

_CHANNELS = (1, 3, 4)
_FIRST_FEW = 4
_LABELLED_COUNT = 64

Step = Callable[[Any], Any]


def looks_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether one sample's shape is that of an image or a volume with its channels last."""
    return len(shape) >= 3 and shape[-1] in _CHANNELS and shape[0] not in _CHANNELS


def channels_to_end(x: Any) -> Any:
    return x.movedim(1, -1).contiguous() if isinstance(x, Tensor) else np.moveaxis(x, 1, -1)


def flat(x: Any) -> Any:
    return x.reshape(len(x), -1)


class Preceded(nn.Module):
    """`net` after a `step` that rearranges its input."""

    def __init__(self, step: Step, net: nn.Module) -> None:
        super().__init__()
        self.step, self.net = step, net

    def forward(self, x: Tensor) -> Any:
        return self.net(self.step(x))


def precede(step: Step, net: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(net, nn.Module):
        return Preceded(step, net)

    def preceded(x: Any) -> Any:
        return net(step(x))

    # A method's module has to be found, to be put in evaluation mode.
    preceded.__self__ = getattr(net, "__self__", None)  # type: ignore[attr-defined]
    return preceded


@dataclass(frozen=True)
class Layout:
    channels_last: bool = False
    """The stored samples have their channels last."""
    add_channel: bool = False
    step: Step | None = None
    """What the model needs in front of it."""
    note: str = ""

    def arrange(self, x: Tensor) -> Tensor:
        if self.channels_last:
            x = x.movedim(-1, 1)
        return (x[:, None] if self.add_channel else x).contiguous()

    def adapt(self, model: Model) -> Model:
        if self.step is None:
            return model
        adapted = copy.copy(model)
        adapted.net = precede(self.step, model.net)
        return adapted


_AS_GIVEN = Layout()
_MOVED = Layout(channels_last=True, note="The data has its channels last; the model gets them first.")
_KEPT_LAST = Layout(channels_last=True, step=channels_to_end, note="The model gets its channels last, as given.")
_ADDED = Layout(add_channel=True)
_MADE_LAST = Layout(step=channels_to_end, note="The model gets its channels last.")
_FLATTENED = Layout(step=flat, note="The model gets each sample as one flat row.")


def fit(
    model: Model,
    sample: Callable[[int], tuple[Tensor, np.ndarray | None]],
    classes: int,
    device: str | torch.device | None,
) -> tuple[Model, Layout]:
    """Bind the model in the likeliest layout that it takes. `sample(n)` gives up to n inputs with labels."""
    x, _ = sample(_FIRST_FEW)
    errors = []
    partial: list[tuple[Model, Layout]] = []
    for rivals in _candidates(tuple(x.shape[1:])):
        fits: list[tuple[Model, Layout]] = []
        for layout in rivals:
            try:
                bound = layout.adapt(model).bind(
                    layout.arrange(x), classes, device, functools.partial(_sample_in_layout, sample, layout)
                )
            except AmbiguousOutputError:
                raise
            except InputError as error:
                errors.append(error)
                continue
            # A convolution takes three axes for one image with no batch axis, and fails on other batch sizes.
            if x.ndim != 3 or _predictions(bound, layout.arrange(torch.cat([x, x]))) is not None:
                fits.append((bound, layout))
            elif _predictions(bound, layout.arrange(x)) is None:
                partial.append((bound, layout))
            else:
                errors.append(InputError(f"The model takes no batch of {tuple(x.shape[1:])}. Check the shape."))
        if len(fits) > 1:
            # A model that flattens its input takes either order, and only the labels can tell.
            many, labels = sample(_LABELLED_COUNT)
            if labels is not None:
                fits.sort(key=lambda f: -np.sum(_predictions(f[0], f[1].arrange(many)) == labels))
        if fits:
            return fits[0]
    if partial:  # the model fails on some of the samples, which is for the job to report
        return partial[0]
    raise errors[0]


def _sample_in_layout(
    sample: Callable[[int], tuple[Tensor, np.ndarray | None]], layout: Layout
) -> tuple[Tensor, np.ndarray | None]:
    x, labels = sample(_LABELLED_COUNT)
    return layout.arrange(x), labels


def _candidates(shape: tuple[int, ...]) -> list[list[Layout]]:
    """Layouts from the likeliest down. Those in one list are about as likely as each other."""
    if len(shape) < 2:
        return [[_AS_GIVEN]]
    if len(shape) == 2:
        return [
            [_AS_GIVEN],
            [_ADDED],
            [_MOVED],
            [Layout(add_channel=True, step=channels_to_end)],
            [_FLATTENED],
        ]
    if looks_channels_last(shape):
        return [[_MOVED, _KEPT_LAST], [_FLATTENED]]
    return [[_AS_GIVEN], [_MOVED], [_MADE_LAST], [_FLATTENED]]


def _predictions(model: Model, x: Tensor) -> np.ndarray | None:
    with model.borrowed(), torch.no_grad():
        try:
            return model(x.to(model.device)).argmax(1).cpu().numpy()
        except Exception:  # this layout is not the one
            return None
