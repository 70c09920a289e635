"""The process that starts every entry and ends all that it leaves behind, even once the referee is killed.

It runs as a script, so that it loads nothing but what it is told to. It imports PyTorch once and never computes, so
each of feint's own entries starts in a fork of it, in milliseconds and with nothing left from another match.
"""

import ctypes
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

LOG_BYTES = 1 << 18
"""How much is kept of each end of a log."""
_SET_CHILD_SUBREAPER = 36


def serve(control: socket.socket, scratch: str, modules: list[str]) -> None:
    """Give each pair of sockets that arrives a keeper, until the referee is gone."""
    for module in modules:
        with suppress(Exception):  # the entry that needs it will say what is wrong
            import_module(module)
    with suppress(ConnectionError):
        while sockets := socket.recv_fds(control, 1, 2)[1]:
            if os.fork() == 0:
                control.close()
                _end_with(lambda: _keep(*map(Connection, sockets)))
            for number in sockets:
                os.close(number)
            _reap(os.WNOHANG)
    _reap(0)
    shutil.rmtree(scratch, ignore_errors=True)


def _reap(options: int) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass


def _keep(link: Connection, line: Connection) -> None:
    """Run one entry until it ends, its time is up, or `link` says anything or closes. Then report on `link`."""
    if sys.platform == "linux":
        # Orphans come here, whichever group or session they have moved to.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with suppress(EOFError, ConnectionError):
        work, home, environment, seconds = link.recv()
        reader, writer = os.pipe()
        started = time.monotonic()
        if (child := os.fork()) == 0:
            link.close()
            _end_with(lambda: _enter(work, home, environment, writer, line))
        os.close(writer)
        line.close()
        link.send("started")
        log, late = _Log(reader), threading.Event()

        def guard() -> None:
            if not link.poll(seconds):
                late.set()
            _kill(child, -child)

        threading.Thread(target=guard, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        spent, was_late = time.monotonic() - started, late.is_set()
        _kill(-child)
        _end_orphans()
        link.send((status, spent, was_late, log.text()))


def _enter(work: list[str] | bytes, home: str, environment: dict[str, str], log: int, line: Connection) -> None:
    """Become the entry. `work` is a command, or a pickled function of `line`."""
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(home)
    if isinstance(work, bytes):
        pickle.loads(work)(line)
        return
    line.close()
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and a program would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(work[0], work, environment | {"PWD": home})
    except OSError as error:
        sys.exit(f"Cannot start {work[0]}: {error.strerror}.")


def _end_with(work: Callable[[], None]) -> None:
    """The whole life of a process. A fork must never return into its parent's loop."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as error:
        if isinstance(error.code, int | None):
            status = error.code or 0
        else:
            print(error.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _kill(*targets: int) -> None:
    for target in targets:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)


def _end_orphans() -> None:
    tasks = Path("/proc/self/task")
    while orphans := [int(pid) for file in tasks.glob(f"{os.getpid()}/children") for pid in file.read_text().split()]:
        _kill(*orphans)
        for orphan in orphans:
            os.waitpid(orphan, 0)


class _Log:
    """Drains a pipe, and keeps the start and the end of what came."""

    def __init__(self, pipe: int) -> None:
        self._kept, self._dropped = bytearray(), 0
        self._thread = threading.Thread(target=self._drain, args=(pipe,), daemon=True)
        self._thread.start()

    def _drain(self, pipe: int) -> None:
        while part := os.read(pipe, 1 << 16):
            self._kept += part
            excess = max(len(self._kept) - 2 * LOG_BYTES, 0)
            del self._kept[LOG_BYTES : LOG_BYTES + excess]
            self._dropped += excess

    def text(self) -> bytes:
        self._thread.join(1)  # away from Linux, an orphan may have kept the pipe
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() * bool(self._dropped)
        return bytes(self._kept[:LOG_BYTES] + gap + self._kept[LOG_BYTES:])


if __name__ == "__main__":
    channel = socket.socket(fileno=int(sys.argv[1]))
    sys.path[:] = sys.argv[3].split(os.pathsep)
    _end_with(lambda: serve(channel, sys.argv[2], sys.argv[4:]))
