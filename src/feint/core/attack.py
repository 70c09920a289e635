"""What an attack declares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from feint.core.errors import InputError
from feint.core.losses import LOSSES

if TYPE_CHECKING:
    from feint.core.run import Run

Access = Literal["labels", "scores", "gradients"]
ACCESS: tuple[Access, ...] = ("labels", "scores", "gradients")
"""What a model can reveal, from least to most."""


def _number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


_Rule = tuple[Callable[[Any], bool], str]
_COUNT: _Rule = (lambda v: _number(v) and isinstance(v, Integral) and int(v) > 0, "a whole number from 1 up")
_VOCABULARY: dict[str, _Rule] = {
    **dict.fromkeys(("steps", "restarts", "queries", "rounds", "probes"), _COUNT),
    "step_size": (lambda v: v is None or (_number(v) and v > 0), "a number above 0"),
    "rivals": (lambda v: v is None or _COUNT[0](v), _COUNT[1]),
    "candidates": _COUNT,
    **dict.fromkeys(("overshoot", "beta"), (lambda v: _number(v) and v >= 0, "a number from 0 up")),
    "smoothing": (lambda v: _number(v) and v > 0, "a number above 0"),
    **dict.fromkeys(("population", "top"), _COUNT),
    "haste": _COUNT,
    "confidence": (lambda v: _number(v) and v >= 0, "a number from 0 up"),
    "fraction": (lambda v: _number(v) and 0 < v <= 1, "a number above 0 and at most 1"),
    "loss": (lambda v: isinstance(v, str) and v in LOSSES, f"one of {', '.join(LOSSES)}"),
}


@dataclass(frozen=True)
class Attack(ABC):
    """Hyperparameters, and a search that yields once a step.

    A field with a name that attacks share, such as `steps` or `loss`, is validated here.
    """

    access: ClassVar[Access] = "gradients"
    norms: ClassVar[tuple[str, ...]] = ("Linf", "L2")
    minimal: ClassVar[bool] = False
    """Whether it closes in on the smallest distance, from anywhere, and does not stay within a budget."""
    needs_start: ClassVar[bool] = False
    """Whether it sets out from an input that meets the goal, and so has a use for one on `state.start`."""
    past_success: ClassVar[bool] = False
    """Whether it wants more than the goal, and so has work to do on samples that meet it already."""
    low_precision: ClassVar[bool] = True
    """Whether it may search on a twin in low precision. A single step has no later ones to mend its errors."""
    paper: ClassVar[str] = ""

    def __post_init__(self) -> None:
        # In a user's own attack, the other names may mean something else.
        ours = type(self).__module__.startswith("feint.")
        checked = _VOCABULARY.keys() if ours else ("steps", "restarts", "queries")
        for name in (field.name for field in fields(self) if field.name in checked):
            value, (valid, wanted) = getattr(self, name), _VOCABULARY[name]
            if not valid(value):
                raise InputError(f"{self.name}'s {name} must be {wanted}, not {value!r}.")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def watched(self) -> str | None:
        """The layer of the user's module that it reads through `run.watching`, which a twin must leave intact."""
        return None

    def starts(self, index: np.ndarray, x: Tensor) -> Tensor | None:
        """The user's own choice of `state.start` for the samples `x`, which are at `index` in the data."""
        return None

    @abstractmethod
    def search(self, run: Run) -> Iterator[None]:
        """Query `run`, which keeps the best input. Tensors that outlive a yield go on `run.state`."""
