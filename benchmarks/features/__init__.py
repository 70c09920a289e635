"""Each feature of feint as a job for product.py: a Python call, a command, and a peer's call where there is one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    """All that a job needs is made before it, and is no part of its time."""

    given: str
    """The input, in words."""
    python: Callable[[], Any]
    command: Callable[[], Sequence[object]]
    """The words after `feint`."""
    outcome: Callable[[Any], str]
    """What either side's call returned, as a figure."""
    peers: dict[str, Callable[[], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scratch:
    """Where the jobs keep their files."""

    folder: Path
    fashion: Path
    """Fashion-MNIST's idx files."""
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def fresh(self, suffix: str = "") -> Path:
        """A path that does not exist yet, since a job would resume the run that it found."""
        return self.folder / f"{next(self._numbers)}{suffix}"


Feature = Callable[[Scratch, bool], Job | None]
"""From whether the input is the large one. None where there is no such input."""
