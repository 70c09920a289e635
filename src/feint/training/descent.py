"""The fitting loop as a classifier's training needs it: shared between processes, and clipped."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.fitting import Fit
from feint.training.method import Method, under
from feint.training.recipe import Recipe
from feint.training.team import Team

_LONGEST_GRADIENT = 1.0
_NARROW, _MOST_BOOST = 256, 4.0


class Diverged(ArithmeticError):
    """The loss or a gradient is not finite. The weights are those from before the step."""


class Descent(Fit):
    """Each process's loss must be its share of the batch's mean."""

    def __init__(self, net: nn.Module, method: Method, samples: int, recipe: Recipe, team: Team) -> None:
        assert recipe.epochs and recipe.batch and recipe.rate is not None and recipe.decay is not None
        # Batch norm needs two rows in each process.
        if samples < 2 * team.size:
            raise InputError(f"{samples} samples are too few for {team.size} processes. Start fewer.")
        batch = max(recipe.batch, 4 * team.size)
        super().__init__(
            net.parameters(),
            samples,
            epochs=recipe.epochs,
            batch=batch,
            rate=recipe.rate,
            decay=recipe.decay,
            seed=recipe.seed,
        )
        self._net, self._method, self._team = net, method, team
        boosts = _boosts(net)
        self._groups = {}
        for parameter in self._parameters:
            self._groups.setdefault(boosts[parameter], []).append(parameter)

    def moments(self) -> dict[str, Tensor]:
        states = enumerate(self._optimizer.state.get(parameter, {}) for parameter in self._parameters)
        return {f"{at}.{name}": tensor for at, state in states for name, tensor in state.items()}

    def restore(self, done: int, moments: Mapping[str, Tensor]) -> None:
        self.done = done
        for at, parameter in enumerate(self._parameters):
            if state := under(f"{at}.", moments):
                # The fused optimiser needs its moments laid out as the parameter is.
                like = {name: torch.empty_like(parameter).copy_(t) for name, t in state.items() if name != "step"}
                self._optimizer.state[parameter] = like | {"step": state["step"].to(parameter.device)}

    def _backward(self, value: Tensor) -> float:
        value.backward(inputs=self._parameters)
        total = value.detach().float().clone()
        if self._team.size > 1:
            used = total.new_tensor([parameter.grad is not None for parameter in self._parameters])
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
            self._team.add_up([total, used, *gradients])
            for parameter, gradient, count in zip(self._parameters, gradients, used.tolist(), strict=True):
                parameter.grad = gradient if count else None
            self._team.follow(self._net.buffers())
        length = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if not math.isfinite(reading := float(total)):
            raise Diverged(f"The loss became {reading}")
        if not length.isfinite():
            named = [(name, p.grad) for name, p in self._net.named_parameters() if p.grad is not None]
            culprit = next((name for name, grad in reversed(named) if not grad.isfinite().all()), "the weights")
            raise Diverged(f"The loss is {reading:.3g}, but the gradient of {culprit} became {float(length)}")
        nn.utils.clip_grads_with_norm_(self._parameters, _LONGEST_GRADIENT, length)
        return reading

    def _descend(self, share: float) -> None:
        super()._descend(share)
        self._method.after_step(self._net)


def _boosts(net: nn.Module) -> dict[Tensor, float]:
    """A multiple of the learning rate for each parameter.

    Adam moves all weights alike, though a layer with few inputs needs larger ones. The first layer is such a
    one, and robustness waits for it to sharpen.
    """
    boosts: dict[Tensor, float] = {}
    for layer in net.modules():
        weight = getattr(layer, "weight", None)
        inputs = weight.shape[1:].numel() if isinstance(weight, Tensor) and weight.ndim > 1 else _NARROW
        boost = min(max(1.0, _NARROW / max(inputs, 1)) ** 0.5, _MOST_BOOST)
        boosts |= dict.fromkeys(layer.parameters(recurse=False), boost)
    return boosts
