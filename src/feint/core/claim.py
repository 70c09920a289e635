"""Holding an output folder against other processes."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from feint.core import atomic
from feint.core.errors import InputError

_LOCK = ".lock"


def refuse_symbolic_links(directory: Path) -> None:
    """Raise an InputError if there is a symbolic link below `directory`, through which a write could leave it."""
    for parent, _, names in directory.walk():
        if link := next((parent / name for name in names if (parent / name).is_symlink()), None):
            raise InputError(
                f"{link} is a symbolic link, and feint follows none in an output directory. "
                "Remove it, or choose another --out."
            )


@contextmanager
def claimed(path: Path, manifest: str, check: Callable[[Path], object]) -> Iterator[None]:
    """Lock a folder that is new, empty, or has a `manifest` that `check` accepts. Disk errors become advice."""
    try:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. A run needs a folder: choose another name.")
        names = {entry.name for entry in path.iterdir()} if path.exists() else set()
        other_names = names - {_LOCK, manifest + atomic.SUFFIX, ".DS_Store"}
        if manifest in names or not other_names:
            refuse_symbolic_links(path)
        if manifest in names:
            check(path)  # another program's file of that name must not earn its folder a lock file
        elif other_names:
            raise InputError(f"{path} holds other files, and no run of this kind. Choose a new or empty folder.")
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / _LOCK, blocking=False):
            yield
    except Timeout:
        raise InputError(f"A run is in progress in {path}. Wait for it, or choose another folder.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(
                f"The disk that holds {path} is full. Free some space, and the same command resumes the run."
            ) from None
        raise InputError(f"The run cannot be written to {path} ({error}).") from error
