"""Stored values as model inputs: floating point, finite and within the bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.threat import Bounds, Threat
from feint.io.source import Source

_ENTRIES_AT_ONCE = 2**20
_ROUNDING = 5e-7


def as_inputs(stored: Tensor, bounds: Bounds) -> Tensor:
    """A copy of `stored` on the CPU. The clamp removes only rounding, since `check_values` refuses more."""
    if stored.dtype == torch.uint8 and bounds == (0, 1):
        return stored.cpu().float().div_(255)
    return _floating(stored.cpu(), bounds).clamp(*bounds)


def interpret_uint8(source: Source, index: np.ndarray, bounds: Bounds) -> Source:
    """`source`, with uint8 values converted to float unless they are pixels, which `as_inputs` scales."""
    first = source.read(index[:1])
    if first.dtype != torch.uint8 or not first.numel():
        return source
    # From this maximum up, samples of this shape are pixels. A flat row may be a square image, grey or RGB.
    is_square = any(math.isqrt(first.numel() // n) ** 2 * n == first.numel() >= 256 for n in (1, 3))
    threshold = 0 if source.decoded else 32 if first.ndim > 2 else 128 if is_square else 255
    lowest, highest = 255, 0
    for positions in chunks(index, first.numel()) if threshold else ():
        low, high = map(int, source.read(positions).aminmax())
        lowest, highest = min(lowest, low), max(highest, high)
        if highest >= threshold:
            break
    if highest >= threshold:
        return replace(source, preprocessing=(*source.preprocessing, f"uint8 pixels scaled into {list(bounds)}"))
    if lowest < bounds[0] or highest > bounds[1]:
        raise InputError(
            f"The uint8 values in {source.origin} run from {lowest} to {highest}, so they could be pixels or numbers."
            f"\nFor numbers, give their range, such as bounds=(0, {highest}). For pixels, divide them by 255."
        )
    notes = (*source.notes, f"The uint8 values run up to {highest}, so they were taken as numbers and not as pixels.")
    return replace(source, read=partial(_read_as_float, source.read), notes=notes)


def _read_as_float(read: Callable[[np.ndarray], Tensor], positions: np.ndarray) -> Tensor:
    return read(positions).float()


def chunks(index: np.ndarray, entries: int) -> Iterator[np.ndarray]:
    """`index` in pieces of a few megabytes, for samples of `entries` values."""
    rows = max(1, _ENTRIES_AT_ONCE // max(entries, 1))
    return (index[start : start + rows] for start in range(0, len(index), rows))


def check_values(source: Source, index: np.ndarray, bounds: Bounds) -> None:
    """Read every sample once, so that a bad one stops the job before it starts."""
    entries = source.read(index[:1]).numel()
    if not entries:
        raise InputError(f"The samples in {source.origin} hold no values.")
    slack = _ROUNDING * max(map(abs, bounds))
    for positions in chunks(index, entries):
        stored = source.read(positions)
        if stored.dtype == torch.uint8:
            continue
        x = _floating(stored, bounds)
        low, high = torch.tensor([bounds[0] - slack, bounds[1] + slack], dtype=x.dtype).tolist()
        least, most = map(float, x.aminmax())
        if not (low <= least and most <= high):
            rows = x.reshape(len(x), -1)
            row = int((~((rows >= low) & (rows <= high))).any(1).nonzero()[0])
            raise _refusal(rows[row], source.describe(int(positions[row])), bounds)


def _floating(stored: Tensor, bounds: Bounds) -> Tensor:
    if stored.dtype == torch.uint8:
        return stored.float().mul_(bounds[1] - bounds[0]).div_(255).add_(bounds[0])
    if stored.is_complex():
        raise InputError("Inputs must be real numbers. Stack the real and imaginary parts as channels.")
    return stored if stored.is_floating_point() else stored.float()


def _refusal(sample: Tensor, where: str, bounds: Bounds) -> InputError:
    if not sample.isfinite().all():
        return InputError(f"There is a NaN or an infinity in {where}. Repair or remove that sample.")
    least, most = map(float, sample.aminmax())
    cause = f"Values run from {least:.7g} to {most:.7g} in {where}, outside the bounds {list(bounds)}."
    if least >= 0 and 16 <= most <= 255:
        return InputError(f"{cause}\nDivide pixels by 255, or say bounds=(0, 255) or --bounds 0,255.")
    return InputError(
        f"{cause}\nIf the data is normalised, give it as it was before, with "
        "feint.Model(net, mean=..., std=...) or --mean and --std. If this is its true range, set bounds."
    )


def on_grid(data: Data, levels: int, bounds: Bounds) -> bool:
    """Whether every input lies on so many even levels, to within a thousandth of one."""
    for positions in chunks(data.index, data.read(data.index[:1]).numel()):
        steps = (data.read(positions).double() - bounds[0]) * (levels - 1) / (bounds[1] - bounds[0])
        if ((steps - steps.round()).abs() > max(1e-3, 1e-6 * levels)).any():
            return False
    return True


def check_grid(data: Data, threat: Threat, bounds: Bounds) -> None:
    """Budgets on a grid count from the input's own level, so from elsewhere an example could exceed them."""
    if threat.levels is not None and not on_grid(data, threat.levels, bounds):
        raise InputError(
            f"The inputs do not lie on the threat's grid of {threat.levels} levels. "
            "Round them to it in float32, or leave out levels."
        )
