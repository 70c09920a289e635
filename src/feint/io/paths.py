"""Paths as people type them."""

import os
from pathlib import Path


def at_home(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. An unknown user's stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def spec_of(source: object) -> str | None:
    """The name or path that a model or data was given by, or None for an object."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
