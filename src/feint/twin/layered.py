"""A twin for models that take images of any size, and whose path depends on what they see.

`Tuned` records every operation of two passes, which at a detector's sizes takes gigabytes. This one goes by modules:
for the length of a pass, convolutions and linear layers run prepared, and the norms folded into them do nothing.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from feint.twin.convolution import Convolution
from feint.twin.dense import Dense
from feint.twin.tape import Forward

_LEAST_LOW_OUTPUTS = 128  # narrower linear layers are heads, whose small differences decide the answer
_PROBE = 1024.0


class Layers:
    """The modules that passes call while it is `watching`, and which norm follows which convolution."""

    def __init__(self) -> None:
        self.called: dict[nn.Module, int] = defaultdict(int)
        self.entries = 0
        """How many numbers they wrote."""
        self._follows: dict[tuple[nn.Module, nn.Module], int] = defaultdict(int)

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread, last = threading.get_ident(), list[Any]()

        def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if threading.get_ident() != thread or module._modules or not isinstance(output, Tensor):
                return
            self.entries += output.numel()
            if _is_plain(module):
                self.called[module] += 1
                if last and inputs and last[1]() is inputs[0] and last[2] == inputs[0]._version and _is_norm(module):
                    self._follows[last[0], module] += 1
            last[:] = [module, weakref.ref(output), output._version] if _runs_as(module, nn.Conv2d) else []

        with register_module_forward_hook(note):
            yield

    def norms(self) -> dict[nn.Module, nn.Module]:
        """For each convolution that only ever feeds one norm, that norm."""
        pairs = self._follows.items()
        return {conv: norm for (conv, norm), count in pairs if count == self.called[conv] == self.called[norm]}


class Layered:
    """`forward` with frozen weights, norms folded and channels last, computing in `dtype`.

    A layer's output may have another reader than its norm, unseen. So compare it with the model before trusting it.
    """

    def __init__(self, layers: Layers, dtype: torch.dtype) -> None:
        self._dtype, self._steps, norms = dtype, dict[nn.Module, Forward](), layers.norms()
        modules = [m for m, calls in layers.called.items() if calls and not _is_norm(m)]
        for module in modules:
            head = module is modules[-1] or getattr(module, "out_features", _LEAST_LOW_OUTPUTS) < _LEAST_LOW_OUTPUTS
            own = torch.float32 if head else dtype
            if isinstance(module, nn.Conv2d):
                step: Forward = _AnySize(module, norms.get(module), own)
                self._steps |= {norms[module]: _unchanged} if module in norms else {}
            else:
                assert isinstance(module, nn.Linear)
                bias = None if module.bias is None else module.bias.detach().to(own)
                step = Dense(module.weight.detach().to(own), bias)
            self._steps[module] = step if own == dtype else _unlowered(step)

    def __call__(self, forward: Forward, x: Tensor) -> Tensor:
        try:
            for module, step in self._steps.items():
                vars(module)["forward"] = _restrict_to_thread(step, module.forward)
            with torch.autocast(x.device.type, self._dtype) if self._dtype.itemsize == 2 else nullcontext():
                return forward(x)
        finally:
            for module in self._steps:
                vars(module).pop("forward", None)


class _AnySize:
    """A convolution with its norm folded in, prepared again whenever the size of its input changes."""

    def __init__(self, module: nn.Conv2d, norm: nn.Module | None, dtype: torch.dtype) -> None:
        with torch.no_grad():
            weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
            if norm is not None:
                zeros = weight.new_zeros(1, len(weight), 1, 1)
                shift = norm(zeros).flatten()
                scale = (norm(zeros + _PROBE).flatten() - shift) / _PROBE
                weight, bias = weight * scale.view(-1, 1, 1, 1), shift if bias is None else bias * scale + shift
        self._options: Any = {name: getattr(module, name) for name in ("stride", "padding", "dilation", "groups")}
        side = 2 * max(module.kernel_size)
        self._ready = Convolution(
            weight.to(dtype), None if bias is None else bias.to(dtype), size=(side, side), **self._options
        )

    def __call__(self, x: Tensor) -> Tensor:
        ready = self._ready
        if ready.blocked and x.shape[2:] != ready.size:
            self._ready = ready = Convolution(ready.weight, ready.bias, size=(x.shape[2], x.shape[3]), **self._options)
        return ready(x)


def _restrict_to_thread(step: Forward, original: Forward) -> Forward:
    """`step` in the current thread. Any other thread that shares the module still gets `original`."""
    thread_id = threading.get_ident()
    return lambda x: step(x) if threading.get_ident() == thread_id else original(x)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _unlowered(layer: Forward) -> Forward:
    def step(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return layer(x)

    return step


def _runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward


def _is_norm(module: nn.Module) -> bool:
    fixed = isinstance(getattr(module, "running_var", None), Tensor)
    return fixed and (_runs_as(module, nn.BatchNorm2d) or type(module).__name__.endswith("FrozenBatchNorm2d"))


def _is_plain(module: nn.Module) -> bool:
    """Whether it is a layer or a norm that does nothing else."""
    if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
        return False
    if _runs_as(module, nn.Conv2d):
        return module.padding_mode == "zeros" and not isinstance(module.padding, str)
    return _runs_as(module, nn.Linear) or _is_norm(module)
