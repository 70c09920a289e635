"""The tuned twin: the user's own forward pass, with its heavy operations swapped for prepared ones.

Nothing is copied or traced, so any Python in the model still runs, and the model itself is not touched.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core.precision import to_widest_float
from feint.twin.convolution import Convolution
from feint.twin.dense import Dense
from feint.twin.soft import CURVED, KINKED, SoftActivation, Softness
from feint.twin.tape import Call, Forward, Key, Keys, Recording
from feint.twin.winograd import quickest

Step = Callable[..., Tensor]
_RESHAPES = ("flatten", "reshape", "view")


class _Strayed(Exception):
    """A pass took another path through the model than the one that was recorded."""


def soft_steps(recording: Recording, softness: Softness) -> dict[Key, Step]:
    """A stand-in for each activation."""
    return {
        call.key: SoftActivation(_relu_in_place if _may_overwrite(call) else call.key[1], call.name, softness)
        for call in recording.calls
        if call.name in KINKED | CURVED and call.args and call.output.is_floating_point()
    }


class Tuned:
    """`forward` with frozen weights, batch norm folded and channels last, computing in `dtype`."""

    def __init__(self, forward: Forward, recording: Recording, dtype: torch.dtype, soft: dict[Key, Step]) -> None:
        self._forward, self._recording, self._dtype = forward, recording, dtype
        self._steps, self._strayed = dict(soft), False
        for call in recording.calls:
            if call.name == "view" and not isinstance(call.args[-1], torch.dtype):
                self._steps[call.key] = _view
            elif call.key[1] is functional.max_pool2d and call.args[0].is_cpu:
                self._plan_pooling(call)
        layers = [call for call in recording.calls if call.name in ("conv2d", "linear")]
        for call in layers:
            if call.args and recording.fixed(call.args[1:], call.kwargs):
                # Margins are small differences of large logits, so the last layer keeps full precision.
                plan = self._plan_convolution if call.name == "conv2d" else self._plan_linear
                plan(call, torch.promote_types(dtype, torch.float32) if call is layers[-1] else dtype)

    def __call__(self, x: Tensor) -> Tensor:
        low = torch.autocast(x.device.type, self._dtype) if self._dtype.itemsize == 2 else nullcontext()
        try:
            with low, _Swap({} if self._strayed else self._steps):
                return self._forward(x)
        except _Strayed:
            self._strayed = True  # the steps stay, since a CUDA graph may still read their weights
            return self(x)

    def _plan_convolution(self, call: Call, dtype: torch.dtype) -> None:
        options = [call.argument(*at) for at in ((3, "stride", 1), (4, "padding", 0), (5, "dilation", 1))]
        if call.output.ndim == 4 and not isinstance(options[1], str):
            stride, padding, dilation = (_pair(option) for option in options)
            weight, bias = self._folded(call, dtype, self._input_scale(call))
            groups, size = call.argument(6, "groups", 1), call.args[0].shape[2:]
            layer = Convolution(weight, bias, stride, padding, dilation, groups, size)
            self._swap_layer(call, dtype, quickest(layer))

    def _input_scale(self, call: Call) -> Tensor | None:
        """The divisor of a normalisation just before a convolution, which the weights can take over."""
        division = call.source
        if division is None or division.name != "div" or division.key[2] or division.only_user("conv2d") is not call:
            return None
        divisor, channels = division.args[-1], call.args[1].shape[1]
        if division.kwargs or not isinstance(divisor, Tensor) or not self._recording.fixed(divisor):
            return None
        if divisor.numel() != 1 and (divisor.numel(), divisor.shape[-3:]) != (channels, (channels, 1, 1)):
            return None
        if division.args[0].shape != division.output.shape:
            return None
        self._steps[division.key] = guarded(divisor, lambda x: x)
        return divisor.reshape(-1, 1, 1)

    def _plan_pooling(self, call: Call) -> None:
        kernel, stride = _pair(call.argument(1, "kernel_size")), call.argument(2, "stride")
        plain = not any(call.argument(*at) for at in ((3, "padding"), (6, "return_indices")))
        halves = kernel == (2, 2) == _pair(stride or 2) and _pair(call.argument(4, "dilation", 1)) == (1, 1)
        if plain and halves:
            self._steps[call.key] = _max_pool_by_halves

    def _plan_linear(self, call: Call, dtype: torch.dtype) -> None:
        weight, bias = self._folded(call, dtype)
        reshape = call.source
        while reshape is not None and reshape.name == "dropout":
            reshape = reshape.source
        if reshape is not None and reshape.name in _RESHAPES and reshape.only_user("linear") is call:
            shape = reshape.args[0].shape
            if len(shape) == 4 and shape[1] > 3 and reshape.output.shape == (shape[0], shape[1:].numel()):
                # Reorder the weights once, not the channels-last activations on every pass.
                weight = weight.unflatten(1, shape[1:]).permute(0, 2, 3, 1).flatten(1)
                self._steps[reshape.key] = _flatten_channels_last(shape[1:])
        self._swap_layer(call, dtype, Dense(weight, bias))

    def _swap_layer(self, call: Call, dtype: torch.dtype, layer: Forward) -> None:
        def unlowered(x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, enabled=False):
                return layer(x)

        self._steps[call.key] = guarded(call.argument(1, "weight"), layer if dtype == self._dtype else unlowered)

    def _folded(self, call: Call, dtype: torch.dtype, divisor: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A layer's weight and bias in `dtype`, with the batch norm that follows it folded in."""
        weight, bias, norm = (
            call.argument(1, "weight"),
            call.argument(2, "bias"),
            call.only_user("batch_norm"),
        )
        with torch.no_grad():
            weight = weight if divisor is None else weight / divisor
            if (
                norm is not None
                and norm.key[1] is functional.batch_norm
                and call.output.ndim == weight.ndim
                and not norm.argument(5, "training", False)
                and self._recording.fixed(norm.args[1:], norm.kwargs)
            ):
                mean, variance = norm.argument(1, "running_mean"), norm.argument(2, "running_var")
                gamma, beta = norm.argument(3, "weight"), norm.argument(4, "bias")
                scale = (to_widest_float(variance) + norm.argument(7, "eps", 1e-5)).rsqrt()
                scale = (scale * (1 if gamma is None else gamma)).to(torch.promote_types(dtype, torch.float32))
                weight = weight * scale.view(-1, *(1,) * (weight.ndim - 1))
                bias = ((0 if bias is None else bias) - mean.to(scale)) * scale + (0 if beta is None else beta)
                self._steps[norm.key] = guarded(mean, lambda x: x)
            return weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)


class _Swap(TorchFunctionMode):
    def __init__(self, steps: dict[Key, Step]) -> None:
        super().__init__()
        self._steps, self._keys = steps, Keys()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._steps.get(self._keys.next(func), func)(*args, **(kwargs or {}))


def guarded(weight: Tensor, layer: Forward) -> Step:
    """`layer` in place of a call whose second argument was `weight`."""

    def step(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not any(value is weight for value in (*args[:1], *kwargs.values())):
            raise _Strayed
        return layer(x)

    return step


def _flatten_channels_last(shape: torch.Size) -> Step:
    def step(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.shape[1:] != shape:
            raise _Strayed
        return x.permute(0, 2, 3, 1).flatten(1)

    return step


def _may_overwrite(call: Call) -> bool:
    """Whether this is a ReLU on a fresh tensor that nothing else reads."""
    source = call.source
    return source is not None and source.name in ("add", "batch_norm", "conv2d") and source.only_user("relu") is call


def _relu_in_place(z: Tensor, inplace: bool = False) -> Tensor:
    return z.relu_()


def _max_pool_by_halves(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Pooling over 2 by 2. PyTorch's finds the indices even where no gradient needs them, at twice the cost."""
    if x.requires_grad or x.shape[-1] % 2 or x.shape[-2] % 2:
        return functional.max_pool2d(x, *args, **kwargs)
    rows = x[..., ::2, :].maximum(x[..., 1::2, :])
    return rows[..., ::2].maximum(rows[..., 1::2])


def _view(x: Tensor, *shape: Any) -> Tensor:
    """`view`, which a channels-last tensor does not always allow."""
    return x.view(*shape) if x.is_contiguous() else x.reshape(*shape)


def _pair(value: int | tuple[int, ...]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
