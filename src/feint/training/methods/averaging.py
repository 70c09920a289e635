"""Weight averaging."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from feint.training.copies import copied
from feint.training.method import Method, under


@dataclass(eq=False)
class WeightAveraging(Method):
    """Keep a moving average of the weights in place of the last ones (Izmailov et al. 2018; Gowal et al. 2020).

    `decay` is Gowal's. Early on it is lower, so that a short run forgets its start. Batch norm's statistics are
    averaged like the weights.
    """

    paper = "Izmailov et al. 2018"
    partner = "pgd"

    decay: float = 0.995

    def __post_init__(self) -> None:
        self.require("decay", 0, 1)
        self._steps, self._average = 0, dict[str, Tensor]()

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        self._steps, self._average = 0, {}
        return net

    def after_step(self, net: nn.Module) -> None:
        decay = min(self.decay, self._steps / (self._steps + 9))
        self._steps += 1
        for name, live in net.state_dict().items():
            if name not in self._average or not live.is_floating_point():
                self._average[name] = live.clone()
            else:
                # A weight that is pruned to zero must be zero in the average too.
                self._average[name] = self._average[name].to(live.device).lerp_(live, 1 - decay).mul_(live.bool())

    def kept(self, net: nn.Module) -> nn.Module:
        averaged = copied(net)
        averaged.load_state_dict(self._average or net.state_dict())
        return averaged

    def state(self) -> dict[str, Tensor]:
        return {"steps": torch.tensor(self._steps), **{f"average.{name}": t for name, t in self._average.items()}}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._steps = int(state["steps"])
        self._average = {name: tensor.clone() for name, tensor in under("average.", state).items()}
