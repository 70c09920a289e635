"""Twins of a transformer that classifies: its own forward pass, with cheaper linear layers.

A classifier that reads one token has no use for what its last layer makes of the others, so that work is left out, as
is the work on padding. The remaining products run in bfloat16 where the hardware has it, and otherwise in 8-bit
integers on x86 processors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from feint.core import hardware
from feint.twin.dense import Dense

type Layer = Callable[[Tensor], Tensor]

_LEAST_WEIGHTS = 1 << 15
_MOST_NOISE = 0.1  # of the spread between the answers for different texts


class Twin(TorchFunctionMode):
    """A context in which the layers with these weights are swapped. Those in `first` work on one token alone."""

    def __init__(self, layers: dict[Tensor, Layer] | None = None, first: dict[Tensor, Layer] | None = None) -> None:
        super().__init__()
        self._layers, self._first = layers or {}, first or {}
        self._padded: tuple[torch.Size, Tensor] | None = None
        self.skips_padding = bool(layers) and all(weight.is_cpu for weight in self._layers)
        self.tolerance = 0.0
        """How far a margin may be from the one that the user's own call would give."""

    def over(self, mask: Tensor | None) -> Self:
        """For a batch with this attention mask."""
        self._padded = None
        if self.skips_padding and mask is not None and not mask.all():
            self._padded = mask.shape, mask.flatten().nonzero()[:, 0]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1:
            x, weight = args[:2]
            if weight in self._first:
                return self._first[weight](x[:, 0].contiguous())[:, None].repeat(1, x.shape[1], 1)
            if weight in self._layers:
                if self._padded is None or x.shape[:-1] != self._padded[0]:
                    return self._layers[weight](x)
                tokens = self._padded[1]
                y = self._layers[weight](x.flatten(0, 1).index_select(0, tokens))
                return y.new_zeros(x.shape[0] * x.shape[1], y.shape[1]).index_copy_(0, tokens, y).view(*x.shape[:2], -1)
        return func(*args, **(kwargs or {}))


def twins(forward: Callable[[Twin | None], Tensor]) -> tuple[Twin, Twin]:
    """One for scores and one for gradients: each the fastest that agrees with `forward`, a pass over a few texts."""
    try:
        with torch.enable_grad():
            with _Survey() as survey:
                scores = forward(None)
            layers = survey.layers(scores)
    except Exception:  # a model that cannot be looked into is searched as it is
        return Twin(), Twin()
    if not layers:
        return Twin(), Twin()
    scores = scores.detach().float()
    hardware.keep_freed_memory()

    def first_to_agree(*ways: Callable[[_Linear], Layer]) -> Twin:
        first = {layer.weight: _float32(layer) for layer in layers if layer.first}
        for way in ways:
            try:
                twin = Twin({layer.weight: way(layer) for layer in layers if not layer.first}, first)
                with torch.no_grad():
                    noise = _spread(forward(twin).float() - scores, centred=False)
            except RuntimeError, AttributeError:  # this build of PyTorch lacks the kernel
                continue
            if noise <= _MOST_NOISE * _spread(scores):
                twin.tolerance = 4 * noise
                return twin
        return Twin()

    if hardware.has_bfloat16(scores.device):
        return (first_to_agree(_bfloat16, _float32),) * 2
    precise = first_to_agree(_float32)
    x86 = scores.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return first_to_agree(_Int8, _float32) if x86 else precise, precise


@dataclass
class _Linear:
    weight: Tensor
    bias: Tensor | None
    peaks: Tensor
    """The largest value seen in each input channel."""
    outputs: list[Tensor]
    first: bool = False
    """Whether only its output for the first token bears on the answer."""


class _Survey(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Tensor, _Linear] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is functional.linear and len(args) == 3 and args[0].ndim == 3 and _is_heavy(args[1]):
            x, weight, bias = args
            peaks = x.detach().abs().amax((0, 1))
            layer = self._seen.setdefault(weight, _Linear(weight, bias, peaks, []))
            layer.peaks = layer.peaks.maximum(peaks)
            layer.outputs.append(output.requires_grad_())
        return output

    def layers(self, scores: Tensor) -> list[_Linear]:
        layers = list(self._seen.values())
        # Only the last few can be spared, so the gradient need not go further back.
        last = [layer for layer in layers[-8:] if len(layer.outputs) == 1]
        if last:
            slopes = torch.autograd.grad(scores.square().sum(), [layer.outputs[0] for layer in last], allow_unused=True)
            for layer, slope in zip(last, slopes, strict=True):
                layer.first = slope is not None and slope.shape[1] > 1 and not slope[:, 1:].any()
        for layer in layers:
            layer.outputs.clear()
        return layers


class _Int8:
    """Weights in 7 bits and inputs in 8, which AVX2 can sum with no overflow. Each token has a scale of its own.

    A few channels of a transformer run far larger than the rest, so the weights take over part of their range, as in
    SmoothQuant (Xiao et al. 2023).
    """

    def __init__(self, layer: _Linear) -> None:
        weight = layer.weight.detach()
        self._bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        self._shrink = (
            weight.abs().amax(0).clamp_min(1e-8) / layer.peaks.clamp_min(layer.peaks.median() + 1e-8)
        ).sqrt()
        weight = weight / self._shrink
        self._steps = weight.abs().amax(1).clamp_min(1e-12) / 63
        self._zeros = torch.zeros(len(weight), dtype=torch.int64)
        self._packed = torch.ops.onednn.qlinear_prepack(weight.div_(self._steps[:, None]).round_().to(torch.int8), None)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]) * self._shrink
        steps = rows.amax(1, keepdim=True).maximum(-rows.amin(1, keepdim=True)).clamp_min_(1e-12) / 127
        whole = rows.div_(steps).add_(128.5).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise.default(
            whole, 1.0, 128, self._packed, self._steps, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, product, steps, out=product).view(*x.shape[:-1], -1)


def _is_heavy(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _dense(layer: _Linear, dtype: torch.dtype) -> Dense:
    return Dense(layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.detach().to(dtype))


def _float32(layer: _Linear) -> Layer:
    return _dense(layer, torch.float32)


def _bfloat16(layer: _Linear) -> Layer:
    dense = _dense(layer, torch.bfloat16)
    return lambda x: dense(x).float()


def _spread(scores: Tensor, centred: bool = True) -> float:
    """The typical size of the differences between classes, about their means over the rows if `centred`."""
    leads = scores - scores.mean(1, keepdim=True) if scores.shape[1] > 1 else scores / 2
    return 2 * float((leads - leads.mean(0) * centred).square().mean().sqrt())
