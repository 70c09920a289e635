"""Models to make examples on, each behind whatever turns the job's inputs into its own."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from feint.attacks.transfer.conventions import Convention, clearly_better
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.norms import L1, L2, Linf
from feint.core.oracle import Oracle
from feint.core.precision import widened
from feint.core.threat import Bounds, Threat
from feint.io.card import Framing, card_of
from feint.io.layout import Layout, fit
from feint.io.models import load_model
from feint.io.models.hubs import Framed

Labelled = Callable[[], tuple[Tensor, Tensor]]
_SIDES = (32, 28, 64, 224, 96, 128, 299, 256, 384, 8, 14, 16, 48, 112, 160, 192, 227, 240, 260, 288, 300, 380, 448, 512)
"""The sizes to try on a model that refuses the data's, commonest first."""


@dataclass(frozen=True)
class Adapter:
    """A differentiable map from the job's inputs to a surrogate's."""

    shape: tuple[int, ...]
    scale: float = 1.0
    shift: float = 0.0
    framing: Framing | None = None
    """The resize and crop of the model under attack. Examples transfer far worse from another view of the image."""
    layout: Layout | None = None
    input_bounds: Bounds | None = None
    """The range of the job's inputs. None if it is the surrogate's own."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.framing is not None:
            x = Framed(nn.Identity(), self.framing)(x)
        if x.shape[1] != self.shape[0]:
            x = x.mean(1, keepdim=True).expand(-1, self.shape[0], -1, -1)
        if x.shape[2:] != self.shape[1:]:
            wide = widened(x)
            x = functional.interpolate(wide, self.shape[1:], mode="bilinear", antialias=True).to(x.dtype)
        if (self.scale, self.shift) != (1, 0):
            x = x * self.scale + self.shift
        return x if self.layout is None else self.layout.arrange(x)

    def threat(self, threat: Threat) -> Threat:
        """About the same threat, on the surrogate's scale."""
        scaled = self.scale != 1 and threat.eps and isinstance(threat, Linf | L2 | L1)
        return replace(threat, eps=threat.radius * self.scale) if scaled else threat


@dataclass(frozen=True)
class Surrogate:
    """A bound model, and the way to it."""

    name: str
    model: Model
    adapter: Adapter
    note: str = ""
    """What was decided about its inputs that the user should know."""

    @classmethod
    def same_as(cls, name: str, model: Model, x: Tensor) -> Surrogate:
        """A model that is bound to inputs like `x` already."""
        return cls(name, model, Adapter(tuple(x.shape[1:])))

    @classmethod
    def load(cls, spec: Any, victim: Model, x: Tensor, labelled: Labelled | None = None) -> Surrogate:
        """Any form of model, made ready for the inputs `x` of `victim`, on its device.

        `labelled` gives inputs with their labels, to try a network on that states no range and no normalisation.
        """
        name = _name(spec)
        try:
            loaded = load_model(spec, device=victim.device)
            bare = (
                not isinstance(spec, Model) and loaded.bounds == (0, 1) and loaded.mean is None and loaded.std is None
            )
            if bare:
                loaded.bounds = victim.bounds
            surrogate = cls(name, *_bind(loaded, victim, x[:2], _shapes(loaded, victim, tuple(x.shape[1:]))))
        except InputError as error:
            raise InputError(f"Surrogate {name}: {error}") from error
        _check_classes(surrogate, victim)
        return surrogate._at_its_best(loaded, victim, *labelled()) if bare and labelled else surrogate

    def _at_its_best(self, bare: Model, victim: Model, x: Tensor, labels: Tensor) -> Surrogate:
        def under(convention: Convention) -> Surrogate:
            note = f"Surrogate {self.name} gets {convention.name}, with which it is right far more often than without."
            return Surrogate(self.name, *_bind(convention.on(bare), victim, x[:2], [self.adapter.shape]), note)

        def right(surrogate: Surrogate) -> int:
            with surrogate.model.borrowed():
                scores = Oracle.exact(surrogate.model).scores(surrogate.adapter(x.to(victim.device)))
            return int((scores.argmax(1).cpu() == labels).sum())

        def count(convention: Convention) -> int:
            try:
                return right(under(convention))
            except InputError:  # it checks its inputs' range, or has other channels than this mean
                return 0

        # Inputs far out of range make a network give one answer to all, which beats being always wrong.
        to_beat = max(right(self), int(labels.bincount().max()))
        better = clearly_better(victim, self.adapter.shape[0], len(x), to_beat, count)
        return self if better is None else under(better)


def _name(spec: Any) -> str:
    if isinstance(spec, str | os.PathLike):
        return os.fspath(spec)
    net = spec.net if isinstance(spec, Model) else spec
    return getattr(net, "__name__", type(net).__name__)


def _bind(loaded: Model, victim: Model, x: Tensor, shapes: Iterable[tuple[int, ...]]) -> tuple[Model, Adapter]:
    errors = []
    for shape in shapes:
        adapter = Adapter(shape, *_rescaling(victim.bounds, loaded.bounds), card_of(victim).framing)
        try:
            bound, layout = fit(loaded, partial(_unlabelled, adapter(x)), victim.classes, victim.device)
        except InputError as error:
            errors.append(error)
        else:
            return bound, replace(adapter, layout=layout, input_bounds=victim.bounds)
    raise errors[0]


def _unlabelled(x: Tensor, count: int) -> tuple[Tensor, None]:
    return x[:count], None


def _shapes(loaded: Model, victim: Model, shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The shapes that the model may want a sample in, likeliest first."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        yield shape
        return
    # A published model gets all that the victim sees: its own crop would leave the edges with no gradient.
    framing, view = card_of(loaded).framing, card_of(victim).framing
    first = shape[1:] if view is None else min(shape[1:], view.size)
    for size in [framing.size] if framing else dict.fromkeys([first, *((side, side) for side in _SIDES)]):
        for channels in (shape[0], 4 - shape[0]):
            yield channels, *size


def _rescaling(given: Bounds, wanted: Bounds) -> tuple[float, float]:
    scale = (wanted[1] - wanted[0]) / (given[1] - given[0])
    return scale, wanted[0] - scale * given[0]


def _check_classes(surrogate: Surrogate, victim: Model) -> None:
    ours, theirs = surrogate.model.classes, victim.classes
    # A model that gives labels may have more classes than it has shown.
    if (ours < theirs and surrogate.model.output != "labels") or (ours > theirs and victim.output != "labels"):
        raise InputError(
            f"Surrogate {surrogate.name} has {ours:,} classes, and the model has {theirs:,}.\n"
            "Choose a surrogate that was trained on the same classes, in the same order."
        )
