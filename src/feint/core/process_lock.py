"""The lock that serializes access to process-wide state.

Calls seed the global generators, switch training modes, install hooks, and set backend flags, warning filters and
streams. Overlapping calls would read each other's values and restore them in the wrong order.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

from feint.core.errors import InputError

_POLL_SECONDS = 0.5
_DEADLOCK_TIMEOUT_SECONDS = 60


class _OwnedLock:
    """A non-reentrant lock that records its owner, and raises where acquiring it would deadlock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.owner_id: int | None = None

    def acquire(self) -> None:
        blocked_frame, blocked_since = None, time.monotonic()
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            frame = _find_blocked_frame(self.owner_id)
            if frame is None or frame is not blocked_frame:
                blocked_frame, blocked_since = frame, time.monotonic()
            elif time.monotonic() - blocked_since > _DEADLOCK_TIMEOUT_SECONDS:
                raise InputError(
                    "Calls to feint run one at a time, and the model or callback of the running call has been blocked "
                    f"on another thread for {_DEADLOCK_TIMEOUT_SECONDS} s, which indicates a deadlock.\n"
                    "Call feint from the thread that runs that model or callback, or from another process."
                )
        self.owner_id = threading.get_ident()

    def release(self) -> None:
        self.owner_id = None
        self._lock.release()

    def reset_after_fork(self) -> None:
        """Only the forking thread exists in the child, so no other owner would ever release the lock."""
        if self.owner_id != threading.get_ident():
            self._lock, self.owner_id = threading.Lock(), None


_LOCK = _OwnedLock()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_LOCK.reset_after_fork)


@contextmanager
def lock_process_state() -> Iterator[None]:
    """Hold the process-wide lock, as a context manager or a decorator. It is reentrant.

    Code that a model's own threads may run, such as a module's `forward`, must not acquire it.
    """
    if _LOCK.owner_id == threading.get_ident():
        yield
        return
    _LOCK.acquire()
    try:
        yield
    finally:
        _LOCK.release()


def _find_blocked_frame(thread_id: int | None) -> FrameType | None:
    """The innermost frame of the thread, if code outside feint is blocked there on a `threading` primitive."""
    frame = sys._current_frames().get(thread_id or 0)
    if frame is None or _get_package(frame) != "threading":
        return None
    packages = (_get_package(caller) for caller, _ in walk_stack(frame))
    caller_package = next((package for package in packages if package not in sys.stdlib_module_names), None)
    return None if caller_package == "feint" else frame


def _get_package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
