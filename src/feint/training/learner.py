"""A model whose weights keep changing, and the quickest way to attack it as it is now."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.modes import differentiable, evaluating
from feint.core.oracle import Oracle
from feint.core.process_lock import lock_process_state
from feint.core.run import Found, search
from feint.core.threat import Threat
from feint.io.wrappers import unwrapped, with_net
from feint.twin import Views
from feint.twin.tape import Recording
from feint.twin.tuned import Tuned

_FINEST = 1.9 / 255  # of the range; bfloat16 rounds away much of a smaller change to an entry


class Learner:
    """`model`, which is bound, with logits for an output. `x` is a few samples.

    With `mixed`, its passes run under autocast to bfloat16, where the hardware and the budget allow.
    """

    def __init__(self, model: Model, x: Tensor, threat: Threat, *, mixed: bool = False) -> None:
        if model.output == "labels":
            raise InputError("The model returns labels, so it has no loss to train on. Have it return logits.")
        self.model, self._x, self._threat, self._shapes = model, x[:8].detach().clone(), threat, _shapes(model)
        with model.borrowed():
            views = Views(model, self._x, threat.members[0])
            self._forward, self._batch = views.unguarded_forward, views.plain.batch
            self._avoid_singularities = views.avoid_singularities
            self._recording = Recording(self._forward, self._x[:2])
            scores = model(self._x).detach()
        self.differentiable = views.access == "gradients"
        self._probabilities = are_probabilities(scores)
        entries = x[0].numel()
        coarse = all(not m.eps or m.eps >= _FINEST * m.diameter(entries, model.bounds) for m in threat.members)
        self._low = views.tuning["bfloat16"] and coarse and model.dtype == torch.float32
        self.mixed = mixed and self._low and not self._probabilities

    @classmethod
    def of(cls, net: Any, x: Tensor, threat: Threat) -> Self:
        """For a module or a `feint.Model` in the user's own loop."""
        return cls((net if isinstance(net, Model) else Model(net)).bind(x[:8]), x, threat)

    @property
    def net(self) -> nn.Module:
        """The user's module."""
        return unwrapped(self.model.net)

    @property
    def stale(self) -> bool:
        """Whether a tensor of the model has been replaced, resized or moved since it was studied."""
        return self._shapes != _shapes(self.model)

    def using(self, net: nn.Module) -> Self:
        """A learner for another module that takes the same inputs. It costs several passes, so keep it."""
        model = with_net(self.model, net).bind(self._x)
        return type(self)(model, self._x, self._threat, mixed=self.mixed)

    def __call__(self, x: Tensor, net: Any = None, weights: Mapping[str, Tensor] | None = None) -> Tensor:
        """The logits of the module, or of `net` in its place, in its present mode and with `weights` swapped in."""
        model = self.model if net is None else with_net(self.model, net)
        if weights is not None:
            module = unwrapped(model.net)
            model = with_net(model, lambda inputs: torch.func.functional_call(module, dict(weights), (inputs,)))
        low = torch.autocast(x.device.type, torch.bfloat16) if self.mixed else nullcontext()
        with low, _ChannelsLast() if self.mixed else nullcontext():
            scores = model(x)
        return scores.clamp_min(1e-30).log() if self._probabilities else scores

    def search(self, attack: Attack, threat: Threat, x: Tensor, goal: Goal, keys: np.ndarray) -> Found:
        """Run `attack` to its end on every row, against a twin of the present weights in evaluation mode."""
        model = self.model
        if attack.access == "gradients" and not self.differentiable:
            raise InputError("The model gives no input gradient to attack it with. Keep its forward pass in PyTorch.")
        with (
            lock_process_state(),
            evaluating(model.net),
            differentiable(model.net, model.device),
            torch.inference_mode(False),
            torch.autocast(x.device.type, enabled=False),
        ):
            x, goal = x.detach().clone(), goal[torch.arange(len(x), device=x.device)]
            dtype = torch.bfloat16 if self._low else torch.promote_types(model.dtype or x.dtype, torch.float32)
            twin = self._forward if attack.watched else Tuned(self._forward, self._recording, dtype, {})
            for forward in (twin, self._forward):
                oracle = Oracle(model, self._avoid_singularities(forward), self._batch, model.columns)
                found = search(attack, oracle, threat, x, goal, keys, stop_early=False)
                # The engine turns an exception into NaN, and a twin that fails must not pass for an attack.
                if not found.gain.isposinf().any():
                    break
        return found


class _ChannelsLast(TorchFunctionMode):
    """Convolutions with their channels last, which the weights select, in a module that is left as it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1 and args[0].ndim == 4:
            args = (args[0], args[1].to(torch.bfloat16, memory_format=torch.channels_last), *args[2:])
        elif func is Tensor.view and not args[0].is_contiguous() and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-3)


def _shapes(model: Model) -> list[tuple[Any, ...]]:
    return [(id(tensor), tensor.shape, tensor.device, tensor.dtype) for tensor in model.tensors()]
