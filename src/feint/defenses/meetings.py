"""Finding the defenses inside any model, module or function, by listening to its passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor, nn


class Meeting(NamedTuple):
    """One call of a defense or of a defended model."""

    module: nn.Module
    x: Tensor
    output: Tensor


_MEETINGS = ContextVar[list[Meeting] | None]("meetings", default=None)


@contextmanager
def meetings() -> Iterator[list[Meeting]]:
    """While open, a list that gains each call as it ends."""
    met: list[Meeting] = []
    token = _MEETINGS.set(met)
    try:
        yield met
    finally:
        _MEETINGS.reset(token)


def announced(module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
    """`output`, after telling whoever listens."""
    if (met := _MEETINGS.get()) is not None:
        met.append(Meeting(module, x, output))
    return output
