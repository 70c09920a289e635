"""The user's forward pass with the same values, and gradients where it would give none."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from torch.overrides import TorchFunctionMode

from feint.core.model import Model
from feint.twin.bridge import Bridge
from feint.twin.head import Head
from feint.twin.tape import EXITS, LAYERS, name_of

STAIRS = frozenset({"ceil", "fix", "floor", "round", "sgn", "sign", "trunc"})
CLAMPS = frozenset({"clamp", "clamp_max", "clamp_min", "clip"})
_REMEMBERED = 8
_PRODUCTS = frozenset({"matmul", "mm"})


@dataclass(frozen=True)
class Unmasked:
    """Passes gradients straight through rounding, through a clamp at its limits, and through `no_grad`.

    Where the gradient is cut between two layers, it goes on to the recent tensor that is most alike. With a
    `bridge`, that replaces the gradient of everything before the first layer. With a `head`, the scores
    are the logits found there.
    """

    model: Model
    head: Head | None = None
    bridge: Bridge | None = None

    def __call__(self, x: Tensor) -> Tensor:
        with _Mode(self, x) as mode:
            output = self.model.raw(x)
        return self.model.as_scores(output) if self.head is None else self.head.read(mode.arguments, len(x))


def is_layer(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call applies weights to its first argument."""
    return bool(args) and (name_of(func) in LAYERS or (name_of(func).strip("_") in _PRODUCTS and args[1].ndim == 2))


class _Mode(TorchFunctionMode):
    def __init__(self, unmasked: Unmasked, x: Tensor) -> None:
        super().__init__()
        self._head, self._bridge, self._x = unmasked.head, unmasked.bridge, x
        self._wanted = torch.is_grad_enabled() and x.requires_grad
        self._latest: defaultdict[int, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self.arguments: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self._head is not None and func is self._head.func and isinstance(args[0], Tensor):
            self.arguments.append(args[0])
        if name in EXITS:
            z = args[0].detach()
            return func(z.float() if z.dtype == torch.bfloat16 else z, *args[1:], **kwargs)
        if name == "_set_grad_enabled" or not self._wanted or torch.is_grad_enabled():
            return self._call(func, name, args, kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_layer(func, args):
            args = (self._reconnected(args[0]), *args[1:])
        base = name.removesuffix("_")
        if (base in STAIRS or base in CLAMPS) and args and args[0].requires_grad:
            z = args[0]
            value = getattr(torch, base)(z.detach(), *args[1:], **kwargs).detach()
            # A clamp's own gradient is zero at exactly its limits, where images have many of their pixels.
            output = through(value, z if base in STAIRS else z.where(value == z, 0))
            output = output if name == base else z.copy_(output)
        else:
            output = func(*args, **kwargs)
        if isinstance(output, Tensor) and output.requires_grad:
            self._latest[output.numel()].append(output)
        return output

    def _reconnected(self, z: Tensor) -> Tensor:
        if self._bridge is not None:
            bridge, self._bridge = self._bridge, None
            self._latest[z.numel()].append(z := through(z, bridge(self._x).to(z.dtype)))
        if z.requires_grad or not z.is_floating_point() or not self._latest[z.numel()]:
            return z
        sources = [source.reshape(z.shape) for source in reversed(self._latest[z.numel()])]
        sources += [source.flip(-1) for source in sources]  # mirrored copies are the commonest second pass
        with torch.no_grad():
            target, *others = ((t - t.mean()).flatten().float() for t in (z, *sources))
            best = int(
                torch.stack([cosine_similarity(target, other, dim=0) for other in others]).nan_to_num(-1).argmax()
            )
            slope = (target.norm() / others[best].norm()).nan_to_num(1, 1)
        return through(z, (sources[best] * slope).to(z.dtype))


def through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
