"""From a model's output to logits, and from those and some alarms to an output that can reject."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.core.precision import widened
from feint.twin.tape import name_of
from feint.twin.unmasked import through

_LOUDEST = 1e12  # an infinite score must still reject, and infinity in the output is no answer at all


class LastSquash(TorchFunctionMode):
    """Remembers the latest softmax or sigmoid, whose output may have saturated where its input has not."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if args and (name := name_of(func)) in ("softmax", "sigmoid"):
            self._latest = name, args[0], output
        return output

    def undo(self, output: Tensor) -> Tensor | None:
        """The log-probabilities, if `output` is that of the latest call."""
        if self._latest is None or self._latest[2] is not output:
            return None
        name, logits = self._latest[0], widened(self._latest[1]).reshape(len(output), -1)
        if (name == "sigmoid") != (logits.shape[1] == 1):
            return None
        return (torch.cat([torch.zeros_like(logits), logits], 1) if name == "sigmoid" else logits).log_softmax(1)


def as_logits(output: Tensor) -> Tensor:
    """Several scores a row, with the logarithm taken of rows that are probabilities."""
    scores = widened(output).flatten(1)
    slack = 1e-5 + 2 * torch.finfo(output.dtype if output.is_floating_point() else scores.dtype).eps
    shares = (scores.amin(1, True) >= 0) & ((scores.sum(1, True) - 1).abs() < slack)
    return (scores.where(shares, 1) + 1e-37).log().where(shares, scores)


def with_rejection(scores: Tensor, alarms: list[Tensor]) -> Tensor:
    """Add the top score plus the loudest alarm as a last column (Carlini and Wagner 2017)."""
    each, top = torch.stack(alarms, 1).to(scores).clamp(-_LOUDEST, _LOUDEST), scores.amax(1)
    # Followed one at a time, two detectors would undo each other's steps.
    alarm = each[:, 0] if len(alarms) == 1 else through(each.amax(1), each.logsumexp(1))
    column = top + alarm
    # Rounding must not swallow a faint alarm. A tie goes to the class, which comes first.
    above = top.detach().nextafter(torch.full_like(top, torch.inf))
    return torch.cat([scores, through(column.maximum(above).where(alarm > 0, column), column)[:, None]], 1)
