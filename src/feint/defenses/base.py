"""What a defense declares: what it computes, and how it is attacked."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.precision import widened
from feint.core.saved import Saved
from feint.core.threat import Threat
from feint.defenses.meetings import announced
from feint.twin.sealed import sealed
from feint.twin.unmasked import through

if TYPE_CHECKING:
    from feint.defenses.stack import Classifier


@dataclass(frozen=True)
class Seen:
    """One pass through all that lies behind a defense."""

    x: Tensor
    """What the defense was given."""
    passed: Tensor
    """What it handed on."""
    scores: Tensor
    """The logits or log-probabilities for that, one column for each class."""
    activations: list[Tensor]
    """The output of each of its `layers`."""
    model: Classifier
    """For more passes."""


class Defense(nn.Module):
    """A step in front of a classifier. It takes inputs in [0, 1], before any normalisation, row by row.

    Write `forward`, and `evaluate` attacks it end to end, or straight through if it has no gradient. Write
    `surrogate` too, and the gradient comes from that.
    """

    paper: ClassVar[str] = ""
    random: bool = False
    """Whether it draws random numbers, so that attacks must average over them (EOT)."""
    layers: Sequence[str] = ()
    """The layers of the classifier whose outputs it wants on `Seen.activations`."""
    straight: bool = False
    """Set by `evaluate` while it takes this defense for the identity on the way back."""

    def forward(self, x: Tensor) -> Tensor:
        """The real thing. It may use NumPy or anything else, and return an array."""
        raise InputError(f"{self.name} works only together with a model. Put it in front of one with feint.defend.")

    def surrogate(self, x: Tensor) -> Tensor:
        """If written, its gradient stands in for that of `forward` (BPDA). `return x` passes it straight through."""
        raise NotImplementedError

    def transform(self, x: Tensor, model: Classifier) -> Tensor:
        """What the classifier gets. Write it in place of `forward` where that depends on the classifier."""
        return self(x) if self.writes("forward") else x

    def answer(self, seen: Seen) -> Tensor:
        """The class scores to give out. Write it to replace the classifier's."""
        return seen.scores

    def propose(self, x: Tensor, goal: Goal, threat: Threat, model: Classifier) -> Iterable[Tensor]:
        """Batches shaped like `x` that may meet `goal`. `evaluate` projects each, tries it, and climbs from it."""
        return ()

    def attacks(self, threat: Threat) -> Sequence[Attack]:
        """Attacks that `evaluate` runs on the whole stack, on what its own search leaves unbroken.

        `threat` has a budget, a typical one where the job has none.
        """
        return ()

    @property
    def fitted(self) -> bool:
        """False until it has learnt what it needs. Using it is an error until then."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, read from the attributes of the same names that hold plain values."""
        # An annotation may name what is imported only for type checkers.
        names = inspect.signature(type(self), annotation_format=Format.FORWARDREF).parameters
        held = {name: vars(self).get(name, self) for name in names}
        return {name: v for name, v in held.items() if isinstance(v, bool | int | float | str | tuple | list | None)}

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        """The defense that a file of this kind holds."""
        defense = cls(**saved.settings)
        defense.load_state_dict(saved.tensors)
        return defense

    @property
    def name(self) -> str:
        return type(self).__name__

    def writes(self, method: str) -> bool:
        """Whether it has its own version of one of the methods above."""
        return getattr(type(self), method) is not getattr(Defense, method)

    def require_fitted(self) -> None:
        if not self.fitted:
            raise InputError(f"{self.name} has not been fitted. Fit it first, or load one that was saved.")

    def extra_repr(self) -> str:
        shown = {name: f"{v:.4g}" if isinstance(v, float) else repr(v) for name, v in self.settings.items()}
        return ", ".join(f"{name}={text}" for name, text in shown.items())

    def __call__(self, x: Tensor) -> Tensor:
        passed = bpda(x, super().__call__, self.surrogate) if self.writes("surrogate") else super().__call__(x)
        return announced(self, x, self.linked(x, passed))

    def linked(self, x: Tensor, passed: Any) -> Tensor:
        """What it made of `x` as a tensor, with a gradient that goes straight through where it has none."""
        if not isinstance(passed, Tensor | np.ndarray):
            raise InputError(f"{self.name} must return a tensor or an array, not {passed!r:.60}.")
        passed = passed if isinstance(passed, Tensor) else torch.from_numpy(passed.copy()).to(x)
        if x.requires_grad and passed.shape == x.shape and (self.straight or not passed.requires_grad):
            return through(passed, x)
        return passed


class Detector(Defense):
    """A defense that rejects the inputs whose `score` is above `threshold`.

    `scale` is a typical difference between scores: by default the threshold's own size. It weighs detectors
    against each other, and against the logits in single attacks.
    """

    threshold: Tensor
    scale: Tensor

    def __init__(self, threshold: float = math.nan, scale: float | None = None) -> None:
        super().__init__()
        if scale is not None and not scale > 0:
            raise InputError(f"{self.name}'s scale must be above 0, not {scale!r}.")
        self.register_buffer("threshold", torch.tensor(float(threshold)))
        self.register_buffer("scale", torch.tensor(float(scale or abs(threshold) or 1)))

    def score(self, seen: Seen) -> Tensor:
        """One value a row, higher for a more suspicious input, with a gradient that an attacker can follow."""
        raise NotImplementedError

    @property
    def fitted(self) -> bool:
        return not self.threshold.isnan()

    def alarm(self, seen: Seen) -> Tensor:
        """The score's excess over the threshold, in units of `scale`: positive exactly where it rejects."""
        score = torch.as_tensor(self.score(seen), device=seen.x.device)
        if score.numel() != len(seen.x):
            raise InputError(f"{self.name}'s score must be one value a sample, not shaped {tuple(score.shape)}.")
        score = widened(score.reshape(-1))
        return (score - self.threshold) / self.scale.nan_to_num(1, 1)


def bpda(x: Tensor, step: Callable[[Tensor], Any], surrogate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Exactly `step(x)`, with the gradient of `surrogate`, or straight through (Athalye et al. 2018)."""

    def both(x: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            # The step may work in place, or take gradients of its own.
            given = x.detach().clone() if x.requires_grad or x.is_inference() else x.detach()
            value = torch.as_tensor(step(given)).to(x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return value
        smooth = x if surrogate is None else surrogate(x)
        if smooth.shape != value.shape:
            raise InputError(
                f"A defense returns shape {tuple(value.shape)} and its surrogate {tuple(smooth.shape)}. "
                "They must be the same."
            )
        return through(value, smooth)

    return sealed(x, both)
