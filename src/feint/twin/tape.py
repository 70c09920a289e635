"""A record of the tensor operations in one forward pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forward = Callable[[Tensor], Tensor]
Key = tuple[int, Callable[..., Any], int]
"""Names a call in every pass: the layers before it, its function, and its calls since the last layer."""

LAYERS = frozenset({"conv1d", "conv2d", "conv3d", "linear"})
EXITS = frozenset({"numpy", "__array__", "tolist"})
"""Ways out of PyTorch."""


class Keys:
    """Names the calls of one pass. Counts restart at each layer, so a loop over samples upsets none after it."""

    def __init__(self) -> None:
        self._layers = 0
        self._counts: dict[Callable[..., Any], int] = {}

    def next(self, func: Callable[..., Any]) -> Key:
        if _is_layer(func):
            self._layers += 1
            self._counts = {}
        count = self._counts.get(func, 0)
        self._counts[func] = count + 1
        return self._layers, func, count


@dataclass(eq=False)
class Call:
    key: Key
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor
    source: Call | None
    """The call that made the first argument."""
    users: list[Call] = field(default_factory=list)
    """The later calls that read the output."""

    @property
    def name(self) -> str:
        return name_of(self.key[1])

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def only_user(self, name: str) -> Call | None:
        """The one call that reads the output, past any dropout that is off, if it has this name."""
        if len(self.users) != 1:
            return None
        user = self.users[0]
        if user.name == "dropout" and user.output is self.output:
            return user.only_user(name)
        return user if user.name == name and user.source is self else None


class Tape(TorchFunctionMode):
    """Every call of `forward(x)` that returns a tensor or leaves PyTorch, and which calls read which."""

    def __init__(self, forward: Forward, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._keys = Keys()
        self._makers: dict[int, Call] = {}
        self._results: list[Tensor] = []  # kept alive, so that no id is used twice
        with torch.no_grad(), self:
            self.output = forward(x)

    def maker(self, tensor: Any) -> Call | None:
        """The last call that wrote `tensor`."""
        return self._makers.get(id(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key, kwargs = self._keys.next(func), kwargs or {}
        output = func(*args, **kwargs)
        results = list(tensors_in(output))
        if results or name_of(func) in EXITS or name_of(func) == "__setitem__":
            call = Call(key, args, kwargs, (results or args)[0], self.maker(args[0]) if args else None)
            for tensor in tensors_in((args, kwargs)):
                if (maker := self.maker(tensor)) is not None:
                    maker.users.append(call)
            self.calls.append(call)
            self._makers.update({id(tensor): call for tensor in results or [args[0]]})
            self._results += results
        return output


class Recording:
    """Two passes through a model: the calls of one, and the tensors that both shared, which are weights."""

    def __init__(self, forward: Forward, x: Tensor) -> None:
        tapes = [Tape(forward, x.clone()) for _ in range(2)]
        first, second = ({id(t) for c in tape.calls for t in tensors_in((c.args, c.kwargs))} for tape in tapes)
        self.calls, self._weights = tapes[0].calls, first & second
        outputs = {id(call.output): call.output.numel() for call in self.calls if not self.fixed(call.output)}
        self.sample_count = len(x)
        self.entries = sum(outputs.values()) // len(x)
        """How many numbers the pass of one row writes."""

    def fixed(self, *values: Any) -> bool:
        """Whether all the tensors among `values` are weights."""
        return all(id(tensor) in self._weights for tensor in tensors_in(values))


def name_of(func: Any) -> str:
    """A function's name, less any overload's; for a property such as `Tensor.data`, the property's."""
    name = getattr(func, "__name__", "").partition(".")[0]
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@lru_cache(maxsize=1024)
def _is_layer(func: Any) -> bool:
    return name_of(func) in LAYERS


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
