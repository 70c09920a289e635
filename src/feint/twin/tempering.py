"""Warms a softmax that has saturated inside native code, where only the dispatcher can see it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from feint.twin.tape import Forward

_WIDEST_GAP = 20.0


class Tempered(TorchDispatchMode):
    """`forward`, with each softmax over `classes` at a temperature that keeps the scores of `x` apart from zero."""

    def __init__(self, forward: Forward, classes: int, x: Tensor) -> None:
        super().__init__()
        self._forward, self._classes, self._widest, self.temperature = forward, classes, 0.0, 1.0
        with torch.no_grad():
            self(x)
        self.temperature = max(1.0, self._widest / _WIDEST_GAP)

    def __call__(self, x: Tensor) -> Tensor:
        with self:
            return self._forward(x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._softmax.default and args[0].shape[1:] == (self._classes,):
            if self.temperature == 1:
                self._widest = max(self._widest, float((args[0].amax(1) - args[0].amin(1)).max()))
            args = (args[0] / self.temperature, *args[1:])
        return func(*args, **(kwargs or {}))
