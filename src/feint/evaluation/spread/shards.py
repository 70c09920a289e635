"""A job's shards as errands: the driver reads their data and keeps the books."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from feint.core.cost import Cost
from feint.core.limits import get_limits
from feint.core.once import Trials, passes, trials
from feint.core.progress import Progress
from feint.core.text import counted
from feint.evaluation.job import Job, Outcome
from feint.evaluation.spread import portable
from feint.evaluation.spread.crew import Crew, Errand
from feint.evaluation.spread.packing import pack
from feint.evaluation.spread.place import kind_of

_MIN_MEASURED_SAMPLES = 8
_QUERY_MARGIN = 2
"""Shards overlap only while `max_queries` leaves this many times their expected queries."""


def outcomes(crew: Crew, job: Job, numbers: Sequence[int], progress: Progress) -> Iterator[Outcome]:
    """As `Job.outcomes`, in the order in which workers finish them."""
    if not numbers:
        return
    if len(numbers) == 1 and crew.place.ray is None:
        _advise(job, len(crew.place.devices))
        yield from job.outcomes(numbers, progress)
        return
    layout, progress = job.layout, job.begin(progress)
    done_counts = {number: float(len(span)) for number, span in layout.spans.items()} | dict.fromkeys(numbers, 0.0)
    query_count = sample_count = 0
    setup_query_count = get_limits().query_count  # a worker's set-up takes at most the driver's

    def tell(number: int | None, stage: str, share: float) -> None:
        if number is not None:
            done_counts[number] = share * len(layout.spans[number])
        progress(stage, sum(done_counts.values()) / len(layout.index))

    def can_overlap(running: list[int]) -> bool:
        """Near `max_queries`, parallel shards would use up the queries and all be discarded."""
        queries_per_sample = query_count / sample_count if sample_count >= _MIN_MEASURED_SAMPLES else math.inf
        expected_count = queries_per_sample * layout.count_rows(running) + setup_query_count * len(running)
        return _QUERY_MARGIN * expected_count <= get_limits().remaining_queries

    tell(None, "Starting workers", 0)
    _advise(job, crew.hire(kind_of(job.plan.settings.device), len(numbers)))
    packed = portable.pack_job(job, crew.place.lifted, lambda stage, share: tell(None, stage, share))
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # a worker shares this GPU

    def errand(number: int) -> Errand:
        rows = layout.get_rows(number)
        work = pack(partial(portable.solve, rows, portable.supplies(job, rows)))
        return Errand(number, f"shard {number + 1} of {len(layout.spans)}", work, {portable.KEY: lambda: packed})

    charged = Trials(trials(job.cost))
    for number, (part, examples, made) in crew.run(map(errand, numbers), tell, can_overlap):
        extra, charged = passes(made - charged), charged | made
        cost = Cost(part.cost.forward + extra.forward, part.cost.backward + extra.backward)
        done_counts[number] = len(part.rows)
        query_count += part.cost.forward
        sample_count += len(part.rows)
        yield number, job.charge(replace(part, cost=cost)), examples
        del part, examples


def _advise(job: Job, workers: int) -> None:
    shards = len(job.layout.spans)
    if shards < min(workers, len(job.index)):
        logging.getLogger("feint").warning(
            f"The job has {counted(shards, 'shard')}, too few for {workers} workers. "
            f"To use them all, give --shards {4 * workers}."
        )
