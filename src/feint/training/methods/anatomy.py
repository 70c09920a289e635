"""Finding the hidden layers of the user's module, by watching one pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.modes import evaluating
from feint.core.seeding import seeded
from feint.training.methods.settings import listed

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
WEIGHTED = (*CONVOLUTIONS, nn.Linear)


@dataclass(frozen=True)
class Visit:
    """One call of a module."""

    name: str
    module: nn.Module
    input: Any
    output: Any


class Anatomy:
    """The modules of `net` that `run` calls, in the order that they finish."""

    def __init__(self, net: nn.Module, run: Callable[[], Any]) -> None:
        self._visits: list[Visit] = []
        self._names = {module: name for name, module in net.named_modules() if name}
        with hooked(self._names, self._note), seeded(), evaluating(net), torch.no_grad():
            run()
        self._calls = Counter(visit.name for visit in self._visits)
        weighted = [at for at, visit in enumerate(self._visits) if isinstance(visit.module, WEIGHTED)]
        self.hidden = {
            visit.name: visit
            for visit in self._visits[: max(weighted, default=0)]
            if self._calls[visit.name] == 1 and isinstance(visit.output, Tensor) and visit.output.ndim > 1
        }
        """The modules that run once, before the last layer with weights, and give a tensor."""

    def layer(self, name: str | int | None) -> Visit:
        """The hidden layer of this name. With none, the first that has weights, with its norm and activation."""
        if name is None:
            return self._first_block()
        if (name := str(name)) in self.hidden:
            return self.hidden[name]
        cause = f"Layer {name!r} does not give one hidden tensor a pass" if self._calls[name] else None
        names = ", ".join(list(self.hidden)[:12]) + ", ..." * (len(self.hidden) > 12)
        raise InputError(f"{cause or f'The model runs no layer {name!r}'}. Its hidden layers are: {names or 'none'}.")

    def layers(self, names: Any) -> list[Visit]:
        """As `layer`, for a list of names, or names with commas between them."""
        return [self.layer(name) for name in listed(names) or [None]]

    def follower(self, visit: Visit) -> Visit | None:
        """The hidden layer that runs next, if it takes this one's output and keeps its shape."""
        later = self._visits[[other is visit for other in self._visits].index(True) + 1 :]
        after = next((other for other in later if other.input is visit.output), None)
        if after is None or after.name not in self.hidden or next(after.module.children(), None) is not None:
            return None
        return after if after.output.shape == visit.output.shape and not isinstance(after.module, WEIGHTED) else None

    def _first_block(self) -> Visit:
        visit = next((visit for visit in self.hidden.values() if isinstance(visit.module, WEIGHTED)), None)
        if visit is None:
            raise InputError("The model has no hidden convolution or linear layer. Name a layer with `layer`.")
        while (after := self.follower(visit)) is not None and "Dropout" not in type(after.module).__name__:
            visit = after
        return visit

    def _note(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._visits.append(Visit(self._names[module], module, inputs[0] if inputs else None, output))


@contextmanager
def hooked(layers: Iterable[nn.Module], hook: Callable[[Any, Any, Any], Tensor | None]) -> Iterator[None]:
    """While open, `hook` follows each call of these layers."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
