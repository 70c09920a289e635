"""Gradients for the boxes that non-maximum suppression hides.

An attack that lowers only the reported box lets the next one take its place, step after step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.core.boxes import overlaps
from feint.twin.tape import name_of
from feint.twin.unmasked import through

_ROUNDING = 1e-7


class Suppressed(TorchFunctionMode):
    """Notes each call of torchvision's `nms`, and changes none."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Tensor, Tensor, float, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if name_of(func) == "nms" and len(args) == 3 and args[1].requires_grad:
            self._calls.append((args[0].detach().float(), args[1], args[2], output))
        return output

    def confidence(self, scores: Tensor) -> Tensor:
        """The log-odds of reported `scores`. Half of the gradient of each goes to the boxes that it suppressed."""
        own = _log_odds(scores)
        if not self._calls:
            return own
        total, count = torch.zeros_like(own), torch.zeros_like(own)
        for boxes, candidates, threshold, kept in self._calls:
            kept = kept[torch.isin(candidates.detach()[kept], scores.detach())]
            if len(kept):
                same = (scores[:, None] == candidates[kept]).float()
                hidden = same @ (overlaps(boxes[kept], boxes) > threshold).float()
                total, count = total + hidden @ _log_odds(candidates), count + hidden.sum(1)
        return through(own, (own + (total / count.clamp_min(1)).where(count > 0, own)) / 2)


def _log_odds(scores: Tensor) -> Tensor:
    scores = scores.float()
    if ((scores < 0) | (scores > 1)).any():
        return scores
    return (scores + 1e-30).log() - (1 - scores + _ROUNDING).log()
