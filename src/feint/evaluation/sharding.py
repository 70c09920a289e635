"""How a job's samples are divided into shards."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Self

import numpy as np

from feint.core.limits import Limits
from feint.core.random import derive
from feint.evaluation.workload import Workload

_SHARD_SECONDS = 60
_MIN_SHARDS_PER_LIMIT = 8
"""A shard is planned to take at most the reciprocal of this of `timeout` or `max_queries`."""
MIN_MEMORY_ROWS = 32
_CPU_MAX_ROWS = 1024
_CPU_MAX_VALUES = 1 << 21
_GPU_MEMORY_FACTOR = 8


@dataclass(frozen=True)
class ShardLayout:
    """Shards as spans of a random permutation of the rows, so that every prefix is a random subset of the data."""

    index: np.ndarray
    """Each row's position in the source data."""
    permutation: np.ndarray
    spans: dict[int, range]
    """By shard number, in the order of the permutation."""
    is_ramped: bool = False
    """Whether shards were made small for a limit."""

    @classmethod
    def shuffle(cls, index: np.ndarray, seed: int) -> Self:
        """Return a layout that has no shards yet."""
        return cls(index, np.argsort(derive(np.arange(len(index)), seed, "shards"), kind="stable"), {})

    @classmethod
    def split_in_order(cls, index: np.ndarray, shard_count: int) -> Self:
        """Return the layout of run formats 1 to 3: equal shards in the data's order."""
        return cls(index, np.arange(len(index)), dict(enumerate(split_evenly(range(len(index)), shard_count))))

    def get_rows(self, number: int) -> np.ndarray:
        """Return the rows of a shard, in the data's order."""
        span = self.spans[number]
        return np.sort(self.permutation[span.start : span.stop])

    def collect_rows(self, numbers: Iterable[int]) -> np.ndarray:
        """Return the rows of several shards, concatenated in the order of `numbers`."""
        return np.concatenate([self.get_rows(number) for number in numbers])

    def count_rows(self, numbers: Iterable[int]) -> int:
        return sum(len(self.spans[number]) for number in numbers)

    def find_prefix(self, completed: Collection[int]) -> list[int]:
        """Return the shards before the first incomplete one.

        Only these are a random subset: workers finish shards of easily broken samples sooner than others.
        """
        numbers = list(self.spans)
        return numbers[: next((end for end, number in enumerate(numbers) if number not in completed), None)]

    def replan(self, completed: Collection[int], max_size: int, *, ramp: bool, min_count: int = 1) -> Self:
        """Return a layout with the `completed` shards as they are, and new ones of at most `max_size` for the rest.

        No new shard holds more than its share of `min_count` equal shards.
        """
        row_count = len(self.index)
        shard_count = min(row_count, max(min_count, -(-row_count // max_size)))
        spans = {number: span for number, span in self.spans.items() if number in completed}
        ends = [0, *(end for span in spans.values() for end in (span.start, span.stop)), row_count]
        gaps = [range(start, stop) for start, stop in zip(ends[::2], ends[1::2], strict=True) if start < stop]
        if ramp:
            pending = list(_ramp_up(gaps, min(max_size, max(1, row_count // min_count))))
        else:
            pending = [span for gap in gaps for span in split_evenly(gap, -(-len(gap) * shard_count // row_count))]
        spans |= zip((number for number in count() if number not in completed), pending, strict=False)
        return replace(self, spans=dict(sorted(spans.items(), key=lambda item: item[1].start)), is_ramped=ramp)


def split_evenly(span: range, part_count: int) -> list[range]:
    ends = (span.start + len(span) * part // part_count for part in range(part_count + 1))
    return [range(start, stop) for start, stop in pairwise(ends)]


def compute_memory_size(value_count: int, device_type: str) -> int:
    """Return the most samples of `value_count` values each that a shard may hold in memory."""
    factor = 1 if device_type == "cpu" else _GPU_MEMORY_FACTOR
    return max(MIN_MEMORY_ROWS, min(factor * _CPU_MAX_ROWS, factor * _CPU_MAX_VALUES // value_count))


def compute_shard_size(memory_size: int, workload: Workload, limits: Limits) -> int:
    """Return the most samples in a shard: what fits in memory, in about a minute, and in a fraction of `limits`."""
    sizes: list[float] = [memory_size]
    if workload.seconds:
        sizes.append(_SHARD_SECONDS / workload.seconds)
        if limits.timeout is not None:
            sizes.append(limits.timeout / _MIN_SHARDS_PER_LIMIT / workload.seconds)
    if limits.max_queries is not None:
        sizes.append(limits.max_queries / _MIN_SHARDS_PER_LIMIT / workload.pass_count)
    return max(1, int(min(sizes)))


def _ramp_up(gaps: Iterable[range], max_size: int) -> Iterator[range]:
    """Yield spans of 1, 2, 6, 9, 18, 36, 36, 54, ... rows.

    Small shards are inefficient, so they grow fast at first. Later, a limit discards at most a third of the work.
    """
    planned_count = 0
    for gap in gaps:
        while gap:
            growth = 2 if planned_count < 8 else 1 if planned_count < 64 else 0.5
            size = min(max(1, int(growth * planned_count)), max_size, len(gap))
            yield gap[:size]
            gap = gap[size:]
            planned_count += size
