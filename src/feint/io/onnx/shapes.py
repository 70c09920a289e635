"""Rules for the operations that move values about."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def reshape(x: Tensor, shape: Sequence[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.flatten(1) if axis == 1 and x.ndim > 1 else x.reshape(math.prod(x.shape[:axis]), -1)


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def concat(*parts: Tensor, axis: int) -> Tensor:
    if axis % parts[0].ndim:
        # A constant such as a class token was exported for a batch of one.
        rows = max(map(len, parts))
        parts = tuple(part.expand(rows, *part.shape[1:]) for part in parts)
    return torch.cat(parts, axis)


def split_up(x: Tensor, split: Sequence[int] = (), *, num_outputs: int, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.split(list(split) or math.ceil(x.shape[axis] / num_outputs), axis))


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def take_slice(
    x: Tensor, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = (), steps: Sequence[int] = ()
) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        axis %= x.ndim
        start, end, _ = slice(start, end, step).indices(x.shape[axis])
        if step < 0:
            last = x.shape[axis] - 1
            x, start, end, step = x.flip(axis), last - start, last - end, -step
        x = x[(*[slice(None)] * axis, slice(start, end, step))]
    return x


def constant_of_shape(like: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = torch.zeros(()) if value is None else value.reshape(())
    return fill.to(like.device).expand(like.tolist())
