"""The settings of the loop, and their defaults."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from feint.core.errors import InputError
from feint.core.seeding import check_seed

AUGMENTATIONS = ("none", "shift", "flip")
PRECISIONS = ("mixed", "full")
_SAMPLES_SEEN, _FEWEST_EPOCHS, _MOST_EPOCHS = 600_000, 10, 60
_RATE, _SMALL_MODEL = 3e-3, 300_000
_HEAVY_MODEL, _MOST_STRETCH = 5_000_000, 2
_DECAY, _WARM_UP = 0.05, 0.3
_VALIDATION_SHARE, _MOST_VALIDATION = 0.1, 1000


@dataclass(frozen=True)
class Size:
    """Of a model."""

    parameters: int
    multiplications: int
    """In the convolutions and linear layers, for one sample."""


@dataclass(frozen=True)
class Recipe:
    """None stands for a default that depends on the method, the model or the data."""

    epochs: int | None = None
    batch: int | None = None
    rate: float | None = None
    decay: float | None = None
    warm_up: float | None = None
    augment: str | None = None
    validation: int | None = None
    precision: str = "mixed"
    seed: int = 0

    def __post_init__(self) -> None:
        check_seed(self.seed)
        for name in ("epochs", "batch", "validation"):
            value = getattr(self, name)
            if not (value is None or (isinstance(value, Integral) and int(value) >= 1)):
                raise InputError(f"{name} must be a whole number from 1 up, not {value!r}.")
        for name, most in (("rate", math.inf), ("decay", math.inf), ("warm_up", 1)):
            value = getattr(self, name)
            if not (value is None or (isinstance(value, Real) and 0 <= float(value) < most)):
                raise InputError(f"{name} must be a number from 0 up{' and below 1' * (most == 1)}, not {value!r}.")
        for name, choices in (("augment", (None, *AUGMENTATIONS)), ("precision", PRECISIONS)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is one of {', '.join(filter(None, choices))}, not {getattr(self, name)!r}.")

    def filled(self, samples: int, shape: tuple[int, ...], size: Size, defaults: Mapping[str, Any]) -> Self:
        """With every default chosen, for this many `samples` of one `shape`. `defaults` are the method's."""
        images = len(shape) == 3 and shape[0] <= 4 and min(shape[1:]) >= 16
        # A light model needs more passes to reach what a heavy one does, and can afford them.
        stretch = min(max(math.sqrt(_HEAVY_MODEL / max(size.multiplications, 1)), 1), _MOST_STRETCH)
        epochs = min(max(stretch * _SAMPLES_SEEN / samples, _FEWEST_EPOCHS), _MOST_EPOCHS)
        usual = {
            "epochs": max(round(defaults.get("length", 1) * epochs), 1),
            "batch": 128 if samples >= 20_000 and math.prod(shape) <= 1 << 14 else 64,
            # Wider layers sum more of Adam's equal steps, and so need smaller ones.
            "rate": float(f"{_RATE * min(1, math.sqrt(_SMALL_MODEL / size.parameters)):.2g}"),
            "decay": _DECAY,
            "warm_up": _WARM_UP,
            "augment": "shift" if images else "none",
            "validation": min(math.ceil(_VALIDATION_SHARE * samples), _MOST_VALIDATION),
        }
        chosen: dict[str, Any] = {"seed": int(self.seed)}
        for name, value in usual.items():
            given = getattr(self, name)
            chosen[name] = type(value)(defaults.get(name, value) if given is None else given)
        if samples - chosen["validation"] < 2:
            held = chosen["validation"]
            raise InputError(f"{samples} samples are too few to train on with {held} held out. Give more.")
        if chosen["augment"] != "none" and len(shape) != 3:
            raise InputError(f"Only images can be augmented, and the samples are shaped {shape}. Choose none.")
        return replace(self, **chosen)
