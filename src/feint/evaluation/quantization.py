"""The 8-bit examples for a finished attack's PNG files. They have no effect on its figures."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from feint.core.goal import predictions
from feint.core.masks import Ball
from feint.core.oracle import Oracle
from feint.core.progress import unheard
from feint.core.result import Result, Rows
from feint.io.png import LEVELS

if TYPE_CHECKING:
    from feint.evaluation.array_job import ArrayJob


def quantize_examples(job: ArrayJob, result: Result, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, str]]:
    """Yield an 8-bit example within the budget, and its status, for each example in `batches`."""
    start = 0
    for examples in (part for batch in batches for part in batch.split(job.memory_size)):
        rows = result.rows.select(np.arange(start, start + len(examples)))
        start += len(examples)
        if job.plan.threats[0].levels is None:
            examples = _quantize_batch(job, rows, examples)
        yield from zip(examples, rows.status.tolist(), strict=True)


def _quantize_batch(job: ArrayJob, rows: Rows, examples: Tensor) -> Tensor:
    """Round the examples, and attack on the grid where that changes the prediction. Updates `rows.status`."""
    model, x = job.model, job.data.read(rows.index)
    threat = replace(job.plan.threats[0], levels=LEVELS)
    is_pending = (examples != x).flatten(1).any(1).numpy()
    if not is_pending.any():
        return examples
    if isinstance(threat, Ball):
        examples = threat.settle(examples, x, model.bounds)
        with model.borrowed(job.plan.settings.seed):
            answers = predictions(Oracle.exact(model).scores(examples[is_pending].to(model.device)))
        is_pending[is_pending.copy()] = answers.cpu().numpy() != rows.adversarial_prediction[is_pending]
    if is_pending.any():
        job.begin(unheard)
        solver, pending = job.solver.copy_with_levels(LEVELS), rows.select(is_pending)
        solver.start_pool, solver.checked_index = job.read_start_pool(), None
        targets = None if job.plan.settings.target is None else pending.target
        shard = solver.solve(x[is_pending], pending.label, targets, pending.index, unheard)
        examples[torch.from_numpy(is_pending)] = shard.adversarial
        rows.status = rows.status.astype(object)
        rows.status[is_pending] = shard.rows.status
    return examples
