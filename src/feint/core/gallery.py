"""The few examples that a report shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

SIZE = 12


@dataclass(frozen=True)
class Exhibit:
    """A broken sample, as the model takes it."""

    row: int
    """Its place in the result."""
    label: int
    clean: Tensor
    adversarial: Tensor


def varied(labels: Sequence[int] | np.ndarray) -> list[int]:
    """The places of up to `SIZE` labels, repeating none while another is left: data comes sorted by class."""
    seen: Counter[int] = Counter()
    turns = []
    for label in labels:
        turns.append(seen[label])
        seen[label] += 1
    return np.argsort(turns, kind="stable")[:SIZE].tolist()


def choose(exhibits: Sequence[Exhibit]) -> list[Exhibit]:
    return [exhibits[at] for at in varied([exhibit.label for exhibit in exhibits])]
