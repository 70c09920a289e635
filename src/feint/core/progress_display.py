"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console

from feint.core.text import duration, percent, printable

_LOG_INTERVAL_SECONDS = 15
_MIN_ESTIMATE_SECONDS = 1
"""No time left is shown before the work has run this long."""


@dataclass
class ProgressState:
    """What is known of the work. The working thread writes it, and the display's thread reads it."""

    label: str = ""
    stage: str = "Loading"
    share: float = 0.0
    deadline: float | None = None
    """When the call's timeout expires, by `time.monotonic`."""
    completed: tuple[float, int] = (0, 0)
    """The robust samples and all samples of the completed shards."""
    current: tuple[float, int] = (0, 0)
    """The same for the shard in progress, where the robust count can still decrease."""
    start_time: float = field(default_factory=lambda: time.monotonic())
    is_log: bool = False
    _baseline: tuple[float, float] | None = None
    _has_logged: bool = False

    def update(self, stage: str, share: float) -> None:
        """A `Progress`. The speed is measured from the first call, which excludes loading and a resumed run's past."""
        self._baseline = self._baseline or (time.monotonic(), share)
        self.share = share
        self.announce(stage)

    def announce(self, stage: str) -> None:
        """Set the stage alone. In a log, the first stage is printed at once."""
        self.stage = stage
        if self.is_log and not self._has_logged:
            self.log_line()

    def estimate_remaining_seconds(self) -> float | None:
        now = time.monotonic()
        baseline_time, baseline_share = self._baseline or (now, self.share)
        if self.share <= baseline_share or now - baseline_time < _MIN_ESTIMATE_SECONDS:
            return None
        return (now - baseline_time) * (1 - self.share) / (self.share - baseline_share)

    def format_status(self) -> str:
        parts = [f"{self.share:.0%} in {_format_seconds(time.monotonic() - self.start_time)}"]
        if self.share < 1:
            seconds = self.estimate_remaining_seconds()
            until_timeout = math.inf if self.deadline is None else max(0.0, self.deadline - time.monotonic())
            if seconds is not None and seconds < until_timeout:
                parts.append(f"about {_format_seconds(seconds)} left")
            elif self.deadline is not None:
                parts.append(f"at most {_format_seconds(until_timeout)} left")
        robust_count, sample_count = (sum(counts) for counts in zip(self.completed, self.current, strict=True))
        if sample_count:
            accuracy = percent(robust_count / sample_count, int(sample_count))
            parts.append(f"robust accuracy so far {accuracy} of {sample_count:,}")
        return printable(", ".join(parts) + f": {self.stage}")

    def log_line(self) -> None:
        self._has_logged = True
        Console(stderr=True).out(f"{printable(self.label)} {self.format_status()}".lstrip(), highlight=False)


@contextmanager
def display_progress(state: ProgressState) -> Iterator[None]:
    """Show `state` while the block runs."""
    console = Console(stderr=True)
    state.is_log = not (console.is_terminal or console.is_jupyter)
    with _log_periodically(state) if state.is_log else _show_bar(state, console):
        yield


@contextmanager
def _log_periodically(state: ProgressState) -> Iterator[None]:
    stopped = threading.Event()

    def log_until_stopped() -> None:
        while not stopped.wait(_LOG_INTERVAL_SECONDS):
            state.log_line()

    thread = threading.Thread(target=log_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
    state.log_line()


@contextmanager
def _show_bar(state: ProgressState, console: Console) -> Iterator[None]:
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    def render_bar() -> Table:
        row = Table.grid(Column(no_wrap=True), Column(min_width=10), Column(overflow="fold"), padding=(0, 1))
        row.add_row(Text(printable(state.label)), ProgressBar(1, state.share, width=20), Text(state.format_status()))
        return row

    live = Live(get_renderable=render_bar, console=console, transient=True, redirect_stdout=False, refresh_per_second=8)
    with live:
        live.refresh()
        yield
        live.transient = False  # only a finished bar stays, so that an error message stands alone


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 10 else duration(seconds)
