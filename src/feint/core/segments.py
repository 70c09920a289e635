"""Maps with a class for each pixel, and their intersection over union."""

import base64
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

VOID = -1
"""The class of a pixel that is not scored."""
_SKETCH_SIDE = 160


def tally(answer: np.ndarray, truth: np.ndarray) -> dict[str, list[int]]:
    """For each class in either map: its pixels in the truth, in the answer, and in both."""
    scored = truth != VOID
    truth, answer = truth[scored], answer[scored]
    width = max(truth.max(initial=0), answer.max(initial=0)) + 1
    counts = np.array([np.bincount(part, minlength=width) for part in (truth, answer, truth[truth == answer])])
    classes = np.flatnonzero(counts.any(0))
    return dict(
        zip(("classes", "true", "said", "right"), [classes.tolist(), *counts[:, classes].tolist()], strict=True)
    )


def agreement(tallies: Iterable[Mapping[str, Any]], *, true_only: bool = False) -> tuple[float, float]:
    """Mean IoU and pixel accuracy, over the pixels of all these images together. NaN if none is scored.

    The mean is over the classes in the truth or the answers, or with `true_only` over those in the truth.
    """
    parts = [np.array([one[name] for name in ("classes", "true", "said", "right")], np.int64) for one in tallies]
    classes, *columns = np.concatenate(parts, 1)
    true, said, right = (np.bincount(classes, column) for column in columns)
    if not true.any():
        return np.nan, np.nan
    union = true + said - right
    present = (true if true_only else union) > 0
    return float((right[present] / union[present]).mean()), float(right.sum() / true.sum())


def sketch(classes: np.ndarray) -> dict[str, Any]:
    """A map that is small enough to keep for every image, as JSON values."""
    step = -(-max(classes.shape) // _SKETCH_SIDE)
    small = classes[step // 2 :: step, step // 2 :: step] if min(classes.shape) > step else classes
    return {
        "shape": list(small.shape),
        "cells": base64.b64encode(zlib.compress(small.astype("<i2").tobytes())).decode(),
    }


def from_sketch(stored: Mapping[str, Any]) -> np.ndarray:
    height, width = stored["shape"]
    cells = zlib.decompressobj().decompress(base64.b64decode(stored["cells"]), 2 * height * width)
    return np.frombuffer(cells, "<i2").reshape(height, width)
