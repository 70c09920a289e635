"""A process that talks over its standard streams, and ends when the one that started it does.

It is started as a module and is no fork, so it needs no `__main__` guard in the user's script and may use CUDA.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

Event = tuple[str, Any]
"""A worker says `ready`, `progress`, `queries`, `done` or `failed`. Its link adds `died`."""


class Link:
    """The starter's end."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        # In its own session it does not hear Ctrl-C, which is for the starter to act on.
        self._process = subprocess.Popen(
            [sys.executable, "-Pum", f"{__package__}.{module}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path, **environment},
            start_new_session=True,
        )
        self._to, self._from = cast(BinaryIO, self._process.stdin), cast(BinaryIO, self._process.stdout)

    def tell(self, message: Any) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `hear` reports
            _write(self._to, message)

    def hear(self) -> Event:
        try:
            return pickle.load(self._from)
        except EOFError, pickle.UnpicklingError:
            self._from.close()
            self.close(1)
        status = self._process.returncode
        return "died", f"status {status}" if status >= 0 else f"signal: {signal.strsignal(-status)}"

    def close(self, grace: float = 0) -> None:
        """End it, unless it ends by itself within `grace` seconds."""
        if not grace:
            self._process.kill()
        with suppress(OSError):
            self._to.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        self._process.wait()


class Line:
    """The other end. What the process prints goes to standard error from here on."""

    def __init__(self, at_end: Callable[[], None] = lambda: None) -> None:
        self._from, self._to = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._heard, self._turn = queue.SimpleQueue[Any](), threading.Lock()
        threading.Thread(target=self._listen, args=(at_end,), daemon=True).start()

    def hear(self) -> Any:
        return self._heard.get()

    def tell(self, kind: str, content: Any) -> None:
        with self._turn, suppress(OSError):  # the starter is gone, and `_listen` ends the process
            _write(self._to, (kind, content))

    def _listen(self, at_end: Callable[[], None]) -> None:
        try:
            while True:
                self._heard.put(pickle.load(self._from))
        finally:
            with suppress(Exception):
                at_end()
            os._exit(0)


def _write(stream: BinaryIO, message: Any) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def confined(threads: int, gpus: str | None) -> dict[str, str]:
    """The environment of a worker that computes on so many threads, and sees these GPUs or else its starter's."""
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    return environment if gpus is None else environment | {"CUDA_VISIBLE_DEVICES": gpus}
