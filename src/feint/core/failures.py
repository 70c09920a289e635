"""The exceptions that a model raises during a shard, whose samples then get the status `error`."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from feint.core.errors import brief

_RECORDED: ContextVar[deque[str] | None] = ContextVar("recorded_exceptions", default=None)


@contextmanager
def capture_last_exception() -> Iterator[deque[str]]:
    """Yield a queue that holds the message of the last exception passed to `record_exception`, if any."""
    messages = deque[str](maxlen=1)
    with _RECORDED.set(messages):
        yield messages


def record_exception(error: Exception) -> None:
    if (messages := _RECORDED.get()) is not None:
        messages.append(brief(error))
