"""Arithmetic on batches that keeps each row to itself."""

from collections.abc import Callable

import torch
from torch import Tensor

_PIECE_ENTRIES = 1 << 18


def piecewise(work: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """`work(x, *others)`, on a CPU a few rows at a time, so that what it makes on the way stays in cache."""
    rows = max(1, _PIECE_ENTRIES // max(x.shape[1:].numel(), 1))
    if not x.is_cpu or len(x) <= rows:
        return work(x, *others)
    return torch.cat([work(*piece) for piece in zip(*(part.split(rows) for part in (x, *others)), strict=True)])


def spread(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def length(x: Tensor) -> Tensor:
    """Each row's Euclidean length."""
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)))


def unit(x: Tensor) -> Tensor:
    """Each row scaled to length 1. A zero row stays zero."""
    return x * spread(length(x).clamp_min(torch.finfo(x.dtype).tiny).reciprocal(), x)


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` where `mask` holds, and of `other` elsewhere."""
    return torch.where(spread(mask, chosen), chosen, other)


def assign(target: Tensor, mask: Tensor, source: Tensor) -> None:
    """Copy the rows of `source` where `mask` holds into `target`."""
    if target.is_cpu:
        # Several times faster than `where`, but it would make a GPU wait for the host.
        rows = mask.nonzero()[:, 0]
        if rows.numel():
            target.index_copy_(0, rows, source.index_select(0, rows))
    else:
        torch.where(spread(mask, source), source, target, out=target)


def pull_back(output: Tensor, source: Tensor, outer: Tensor) -> Tensor:
    """The gradient at `source`, from the one at `output`. To hand `outer` to autograd would import SymPy."""
    with torch.enable_grad():
        return torch.autograd.grad((output * outer).sum(), source)[0]


def accumulate(total: Tensor, terms: Tensor, weights: Tensor) -> None:
    """Add each row's `terms`, shaped (rows, count, ...), to `total`, by `weights` shaped (rows, count)."""
    # One at a time, so that rounding does not depend on how many came together.
    for term, weight in zip(terms.unbind(1), spread(weights.to(terms.dtype), terms).unbind(1), strict=True):
        total.addcmul_(term, weight)
