"""The `timeout` and `max_queries` of one call, enforced before each pass through the model."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral, Real

from feint.core.errors import InputError


class LimitReached(BaseException):
    """Interrupts the work. Like KeyboardInterrupt it is no Exception, so no handler takes it for a model failure."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        self.limit = limit
        """`timeout` or `max_queries`."""


_START_TIME = ContextVar[float | None]("start_time", default=None)


@dataclass
class Limits:
    """The limits of one call and its usage so far. Once a limit is reached, every later check raises too."""

    timeout: float | None = None
    max_queries: int | None = None
    start_time: float = field(default_factory=lambda: _START_TIME.get() or time.monotonic(), init=False)
    """When `timeout` began, by `time.monotonic`."""
    query_count: int = field(default=0, init=False)
    _reached_limit: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.timeout is not None and not (_is_positive(self.timeout, Real) and math.isfinite(self.timeout)):
            raise InputError(f"timeout must be a number of seconds above 0, such as 600, not {self.timeout!r}.")
        if self.max_queries is not None and not _is_positive(self.max_queries, Integral):
            raise InputError(f"max_queries must be an integer from 1 up, such as 10000, not {self.max_queries!r}.")

    @property
    def is_active(self) -> bool:
        return self.timeout is not None or self.max_queries is not None

    @property
    def remaining_seconds(self) -> float | None:
        return None if self.timeout is None else max(0.0, self.start_time + self.timeout - time.monotonic())

    @property
    def remaining_queries(self) -> float:
        return math.inf if self.max_queries is None else self.max_queries - self.query_count

    def check_timeout(self) -> None:
        """Raise LimitReached if the timeout has expired, or if a limit was reached earlier."""
        if self._reached_limit is None and self.remaining_seconds == 0:
            self._reached_limit = "timeout"
        if self._reached_limit is not None:
            raise LimitReached(self._reached_limit)

    def reserve_queries(self, count: int) -> None:
        """Count `count` samples that are about to pass through the model, or raise LimitReached."""
        if self._reached_limit is None and count > self.remaining_queries:
            self._reached_limit = "max_queries"
        self.check_timeout()
        self.query_count += count


_LIMITS = ContextVar[Limits | None]("limits", default=None)


def get_limits() -> Limits:
    """Return the limits of the current call."""
    return _LIMITS.get() or Limits()


def reserve_queries(count: int) -> None:
    """As `Limits.reserve_queries`, for the current call."""
    if (limits := _LIMITS.get()) is not None:
        limits.reserve_queries(count)


@contextmanager
def backdate_timeout(start_time: float) -> Iterator[None]:
    """Let the timeout of a call within the block begin at `start_time`, by `time.monotonic`."""
    with _START_TIME.set(start_time):
        yield


@contextmanager
def enforce_limits(limits: Limits) -> Iterator[None]:
    """Apply `limits` within the block. A LimitReached that the job could not turn into a result is an InputError."""
    with _LIMITS.set(limits):
        try:
            yield
        except LimitReached as error:
            raise InputError(
                f"{error.limit}={getattr(limits, error.limit):.10g} was reached before the search of one more sample "
                f"was complete. Raise {error.limit} (--{error.limit.replace('_', '-')}), or lower the effort."
            ) from None


def _is_positive(value: float, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool) and value > 0
