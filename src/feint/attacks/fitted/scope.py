"""The inputs, threat and goal that an attack was fitted for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.imaging.layout import laid_out, upright
from feint.core.model import Model
from feint.core.threat import Bounds, Threat
from feint.core.threats import Transformation
from feint.core.threats.entries import as_entry, from_entry
from feint.io.source import Source, as_tensor
from feint.io.targets import resolve
from feint.io.values import as_inputs, check_values


@dataclass(frozen=True)
class Scope:
    shape: tuple[int, ...]
    """Of one sample, as the model takes it."""
    bounds: Bounds
    threat: Threat
    target: int | None = None
    canvas: tuple[int, ...] = ()
    """In reprogramming, the side of the canvas and the number of the task's classes."""

    @classmethod
    def of(cls, model: Model, data: Data, threat: Threat, target: Any) -> Self:
        if np.ndim(target):
            raise InputError("A fitted attack aims at one class for all samples. Give one target, or none.")
        shape = tuple(data.read(data.index[:1]).shape[1:])
        threat.check(shape)
        return cls(
            shape, model.bounds, threat, None if target is None else int(resolve(target, data, model.classes, True))
        )

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "threat": as_entry(self.threat)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        low, high = values["bounds"]
        threat = from_entry(values["threat"])
        return cls(tuple(values["shape"]), (low, high), threat, values["target"], tuple(values["canvas"]))

    def admit(self, wanted: Scope) -> None:
        """Refuse a job that the fit was not made for. Its grid may differ, and it need not ask for the target."""
        if wanted.shape != self.shape:
            raise self._misshapen(wanted.shape)
        if wanted.bounds != self.bounds:
            raise InputError(f"The attack was fitted on inputs within {self.bounds}, not {wanted.bounds}. Fit another.")
        if replace(wanted.threat.digital, levels=None) != replace(self.threat.digital, levels=None):
            raise InputError(f"The attack was fitted for {self.threat}, not {wanted.threat}. Use that, or fit another.")
        if wanted.target not in (None, self.target):
            aim = "with no target" if self.target is None else f"towards class {self.target}"
            raise InputError(f"The attack was fitted {aim}. Fit another to aim for class {wanted.target}.")

    def render(self, x: Tensor, candidates: Tensor) -> Tensor:
        """The inputs that candidates stand for, with their gradient."""
        threat = self.threat.digital
        if isinstance(threat, Transformation):
            return laid_out(threat.transform(upright(x), candidates, self.bounds), self.shape)
        return candidates

    def settle(self, x: Tensor, candidates: Tensor) -> Tensor:
        """The same in the type of `x`, and exactly within the threat."""
        threat = self.threat.digital
        if isinstance(threat, Transformation):
            return threat.render(x, candidates, self.bounds)
        return threat.settle(candidates.nan_to_num(), x, self.bounds)

    def arrange(self, x: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A user's batch as checked inputs of `shape`, and the way back to its layout."""
        stored = as_tensor(x)
        inputs, restore = self._layout(stored)
        if len(stored):
            check_values(Source(len(stored), stored.__getitem__, origin="x"), np.arange(len(stored)), self.bounds)
        return as_inputs(inputs, self.bounds).contiguous().to(stored.device), restore

    def _layout(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if x.shape[1:] == self.shape:
            return x, lambda examples: examples
        if (1, *x.shape[1:]) == self.shape:
            return x[:, None], lambda examples: examples[:, 0]
        if x.ndim > 2 and x.movedim(-1, 1).shape[1:] == self.shape:
            return x.movedim(-1, 1), lambda examples: examples.movedim(1, -1).contiguous()
        raise self._misshapen(tuple(x.shape[1:]))

    def _misshapen(self, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"The attack was fitted on samples shaped {self.shape}, and these are shaped {shape}. "
            "Give a batch of that shape, or fit another."
        )
