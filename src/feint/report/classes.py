"""Figures for each class."""

from typing import NamedTuple

import numpy as np

from feint.core.result import Result
from feint.core.text import printable

_MOST = 20


class ClassFigures(NamedTuple):
    name: str
    samples: int
    clean: float
    robust: float
    distance: float
    """The median, which is the figure where there is no budget."""


def by_class(result: Result) -> tuple[list[ClassFigures], int]:
    """The classes to show, and how many have samples. Of many, those that lose most samples to the attack."""
    labels, which, counts = np.unique(result.rows.label, return_inverse=True, return_counts=True)
    clean, robust = np.bincount(which, result.rows.clean), np.bincount(which, result.rows.robust[:, -1])
    shown = np.arange(len(labels)) if len(labels) <= _MOST else np.lexsort((robust / counts, robust - clean))[:_MOST]
    median = result.rows.median_radius if result.settings.smoothing else result.rows.median_distance
    figures = [
        ClassFigures(
            printable(result.subject.class_name(int(labels[at]))),
            int(counts[at]),
            float(clean[at] / counts[at]),
            float(robust[at] / counts[at]),
            median(which == at),
        )
        for at in shown
    ]
    return figures, len(labels)
