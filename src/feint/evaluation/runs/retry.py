"""Repeating the search of a stored run's samples on which the model raised an exception."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from feint.core.cost import Cost
from feint.core.limits import LimitReached
from feint.core.progress import Progress, unheard
from feint.core.result import Rows
from feint.evaluation.job import Job, Part
from feint.evaluation.runs.folder import Folder


def retry_failed_samples(
    job: Job, folder: Folder, numbers: Collection[int], progress: Progress
) -> Iterator[tuple[int, Part]]:
    """Yield the new part of each of these shards that has an exception. Its examples are already written."""
    stored_examples = folder.open_examples(job.layout)
    with suppress(LimitReached):  # the other samples keep the status `error`
        for number in sorted(numbers):
            if (stored := folder.read(number)).exception is None:
                continue
            is_failed = stored.rows.status == "error"
            job.begin(unheard)
            retried, found = job.solve_rows(
                job.layout.get_rows(number)[is_failed], lambda stage, share: progress(f"Retrying: {stage}", 1)
            )
            examples = stored_examples.read(number)
            for position, example in zip(np.flatnonzero(is_failed).tolist(), found, strict=True):
                examples[position] = example
            stored_examples.write(number, examples)  # type: ignore[arg-type]
            yield number, _merge_parts(replace(stored, parameters=folder.parameters(number)), job.charge(retried))


def _merge_parts(stored: Part, retried: Part) -> Part:
    """Return `stored` with the rows of `retried` in place of its errors."""
    is_failed = stored.rows.status == "error"
    order = np.where(is_failed, len(is_failed) + np.cumsum(is_failed) - 1, np.arange(len(is_failed)))
    parameters = {}
    for member, table in (retried.parameters | stored.parameters).items():
        parameters[member] = stored.parameters.get(member, np.full((len(order), table.shape[1]), np.nan, table.dtype))
        parameters[member][is_failed] = retried.parameters.get(member, np.nan)
    return Part(
        Rows.join([stored.rows, retried.rows]).select(order),
        Cost(stored.cost.forward + retried.cost.forward, stored.cost.backward + retried.cost.backward),
        stored.seconds + retried.seconds,
        stored.checks + retried.checks,
        list(dict.fromkeys(stored.notes + retried.notes)),
        list({exhibit.row: exhibit for exhibit in stored.gallery + retried.gallery}.values()),
        parameters,
        retried.exception,
    )
