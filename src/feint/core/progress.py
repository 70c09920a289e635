"""How long work reports on itself."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from feint.core import progress_display

_STATE: ContextVar[progress_display.ProgressState | None] = ContextVar("progress_state", default=None)

Progress = Callable[[str, float], None]
"""Hears the name of the stage in hand, and the share of the work that is done."""


def unheard(stage: str, share: float) -> None:
    """The listener for work that nobody follows."""


def part_of(progress: Progress, done: int, parts: int) -> Progress:
    """The listener for the next of so many equal `parts`."""
    return lambda stage, share: progress(stage, (done + share) / parts)


def listening(progress: bool | Progress) -> AbstractContextManager[Progress]:
    """The listener that a user asked for: True for a bar, a function of their own, or False for none."""
    if callable(progress):
        return nullcontext(progress)
    return progress_bar() if progress else nullcontext(unheard)


@contextmanager
def progress_bar(label: str = "") -> Iterator[Progress]:
    """A bar on standard error or, if that is no terminal, a line at intervals. Yields the function that moves it."""
    from feint.core.progress_display import ProgressState, display_progress  # rich is slow to import

    state = ProgressState(label)
    with _STATE.set(state), display_progress(state):
        yield state.update


def announce_stage(stage: str) -> None:
    """Show a stage that precedes the measured work. Like the functions below, it does nothing without a display."""
    if state := _STATE.get():
        state.announce(stage)


def report_deadline(deadline: float) -> None:
    """Cap the time left at `deadline`, by `time.monotonic`."""
    if state := _STATE.get():
        state.deadline = deadline


def report_completed_accuracy(robust_count: float, sample_count: int) -> None:
    """Show the robust accuracy over all completed shards."""
    if state := _STATE.get():
        state.completed, state.current = (robust_count, sample_count), (0, 0)


def report_shard_accuracy(robust_count: float, sample_count: int) -> None:
    """For a search: `robust_count` of the current shard's `sample_count` samples are correct and unbroken so far."""
    if state := _STATE.get():
        state.current = (robust_count, sample_count)
