"""Where matches are played: a scratch folder, and processes for the entries."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from feint.core import pickling
from feint.core.errors import InputError, brief
from feint.tournament import host
from feint.tournament.entries import Entry
from feint.tournament.variables import build_entry_environment

Work = list[str] | Callable[[Connection], object]
"""A command, or a function of the line to the referee."""
_LONGEST_WAIT = 2e6  # seconds; poll counts milliseconds in 31 bits


@dataclass
class Turn:
    """How one entry's part in a match went."""

    seconds: float = 0.0
    late: bool = False
    faults: list[str] = field(default_factory=list)
    """What it did wrong, in phrases that follow its name."""
    log: bytes = b""

    def run_out(self, seconds: float) -> None:
        self.late, self.faults = True, [f"ran past its limit of {seconds:g} s"]


@dataclass
class Process:
    """A running entry."""

    line: Connection
    _link: Connection
    _seconds: float

    def hears(self, seconds: float) -> bool:
        """Wait at most this long for a message on the `line`, or for its end."""
        return self.line.poll(min(max(seconds, 0), _LONGEST_WAIT))

    def wait(self) -> Turn:
        """Its turn, once it and all that it started have ended."""
        try:
            status, spent, late, log = self._link.recv()
        except EOFError, ConnectionError:
            return Turn(faults=["lost the process that watched it"])
        turn = Turn(spent, log=log)
        if late:
            turn.run_out(self._seconds)
        elif status:
            turn.faults.append(
                f"exited with status {status}" if status > 0 else f"was ended by a signal ({signal.strsignal(-status)})"
            )
        return turn

    def stop(self, grace: float) -> Turn:
        """End it, unless it ends by itself within `grace` seconds."""
        self._link.poll(grace)
        with suppress(ConnectionError):
            self._link.send("stop")
        return self.wait()


@dataclass(frozen=True)
class Stage:
    _control: socket.socket
    _root: Path

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, far from the stored matches, whose path says nothing about the match."""
        with TemporaryDirectory(dir=self._root, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    @contextmanager
    def start(self, entry: Entry, work: Work, seconds: float) -> Iterator[Process]:
        """Do `work` in the entry's folder, for at most this long, and no longer than the block."""
        try:
            packed = work if isinstance(work, list) else pickling.dumps(work)
        except Exception as error:  # pickling fails in many ways
            cause = f"It cannot be sent to its own process ({brief(error)}). Name its model as file.py:name."
            raise entry.refusal(cause) from error
        (link, their_link), (line, their_line) = Pipe(), Pipe()
        with link, line:
            with their_link, their_line:
                socket.send_fds(self._control, [b"."], [their_link.fileno(), their_line.fileno()])
            link.send((packed, str(entry.home), build_entry_environment(), min(seconds, _LONGEST_WAIT)))
            link.recv()  # the host may still be importing, which is not on the entry's time
            yield Process(line, link, seconds)

    def run(self, entry: Entry, work: Work, seconds: float) -> Turn:
        with self.start(entry, work, seconds) as process:
            return process.wait()


@contextmanager
def open_stage(modules: Sequence[str] = ()) -> Iterator[Stage]:
    """A stage on this machine. Entries that are functions find `modules` imported."""
    if os.name != "posix":
        raise InputError("A tournament needs Linux or macOS. On Windows, run it in WSL.")
    ours, theirs = socket.socketpair()
    with TemporaryDirectory(prefix="feint-", ignore_cleanup_errors=True) as root, ours, theirs:
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        words = [sys.executable, "-Pu", host.__file__, str(theirs.fileno()), root, path, *modules]
        # In its own session it outlives Ctrl-C, and so can clear up.
        with subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=build_entry_environment(),  # Python entries are forks of the host
        ):
            theirs.close()
            with ours:
                yield Stage(ours, Path(root))
