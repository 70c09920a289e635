"""Temporary files. Only their process can open them, and they go when it does, even if it is killed."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from feint.core.errors import InputError


def scratch_file(owner: object) -> IO[bytes]:
    """A file with no name, which is closed with `owner`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, discard, file)
    return file


def discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries a failed write again
        file.close()


def spare_bytes(share: float) -> int:
    """This share of the free space for temporary files: nothing, if there is no place for them."""
    try:
        return int(share * shutil.disk_usage(tempfile.gettempdir()).free)
    except OSError:
        return 0


@contextmanager
def copying(origin: str) -> Iterator[None]:
    """Turn a failure to write a temporary copy into a refusal."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep a temporary copy of {origin} ({error.strerror or error}). Set TMPDIR to a disk with room."
        ) from None
