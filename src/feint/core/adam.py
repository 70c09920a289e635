"""PyTorch's fused AdamW. An `Optimizer` around it would import the compiler, which takes as long as PyTorch does."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamW:
    def __init__(self) -> None:
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        """For each parameter that has moved, its `step`, `exp_avg` and `exp_avg_sq`."""

    @torch.no_grad()
    def step(self, parameters: Iterable[Tensor], rate: float, decay: float) -> None:
        """Move those of the parameters that have a gradient, and clear it."""
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        states = [self._state_of(parameter) for parameter in gradients]
        steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
        adamw(
            list(gradients),
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )
        for parameter in gradients:
            parameter.grad = None

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter not in self.state:
            step = parameter.new_zeros((), dtype=torch.float32)
            self.state[parameter] = {"step": step} | {
                name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")
            }
        return self.state[parameter]
