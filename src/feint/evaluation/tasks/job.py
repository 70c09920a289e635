"""A task as a job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.cost import Cost
from feint.core.gallery import Exhibit, varied
from feint.core.progress import Progress, part_of
from feint.core.random import derive
from feint.core.result import Examples, Result
from feint.evaluation.job import Job, Part
from feint.evaluation.tasks.base import Task
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.workload import Workload, estimate_pass_count, estimate_workload
from feint.twin.flops import estimate_flops
from feint.twin.tape import Recording

_MEASURED_KINDS = ("text", "scenes")
"""Those whose models can be large. A shard of speech is one clip, and tables and policies size their own."""
_MAX_UNMEASURED_SIZE = 4
_ROWS_PER_PROBE_ROW = 64
_PASS_FACTOR = 3
"""Their searches take about this many times the passes of a classifier of arrays."""


@dataclass(kw_only=True)
class TaskJob(Job):
    task: Task
    attack: Attack | None = None

    @property
    def index(self) -> np.ndarray:
        return self.task.index

    @property
    def memory_size(self) -> int:
        return self.task.shard_size

    @property
    def cost(self) -> Cost:
        return self.task.cost

    def estimate_workload(self) -> Workload:
        task, settings = self.task, self.plan.settings
        pass_count = _PASS_FACTOR * estimate_pass_count(settings, self.plan.threats, self.attack, "gradients")
        size = min(task.shard_size, len(task.index))
        if task.subject.kind not in _MEASURED_KINDS or size <= _MAX_UNMEASURED_SIZE:
            return Workload(pass_count)
        rows = np.arange(0, size, _ROWS_PER_PROBE_ROW)
        inputs = task.read(rows)

        def judge_inputs(placeholder: Tensor) -> Tensor:
            task.judge(rows, inputs)
            return placeholder

        with task.borrowed(settings.seed):
            flops = estimate_flops(Recording(judge_inputs, torch.zeros(len(rows))))
        return estimate_workload(settings, pass_count, flops)

    def fingerprints(self) -> dict[str, str]:
        return self.task.fingerprints()

    def exporter(self, result: Result, examples: Iterable[Examples]) -> tuple[str, Callable[[Path], None]]:
        def export(folder: Path) -> None:
            folder.mkdir()
            self.task.export(folder, result, (x for batch in examples for x in batch))

        return "adversarial", export

    def _solve(self, rows: np.ndarray, progress: Progress) -> tuple[Part, list[Tensor]]:
        task, threats = self.task, self.plan.threats
        keys, checks = derive(task.index[rows], self.plan.settings.seed), []
        with task.borrowed(int(keys[0])):
            ledger = TaskLedger(task, rows, keys, threats[0])
            for level, ledger.threat in enumerate(threats):
                if ledger.threat.eps != 0 and len(ledger.open()):
                    checks += task.search(ledger, part_of(progress, level, len(threats)))
                ledger.conclude()
        outcome, examples = ledger.close(), ledger.examples
        changed = np.flatnonzero([x is not example for x, example in zip(ledger.x, examples, strict=True)])
        gallery = [
            Exhibit(int(rows[at]), int(outcome.label[at]), ledger.x[at], examples[at])
            for at in changed[varied(outcome.label[changed].tolist())].tolist()
        ]
        return Part(outcome, Cost(), 0, checks, list(task.notes), gallery), examples

    def _keep(self, kept: list[Tensor] | None, rows: np.ndarray, found: list[Tensor]) -> list[Tensor]:  # type: ignore[override]
        kept = found[:1] * len(self.task.index) if kept is None else kept  # shards come in any order
        for row, example in zip(rows.tolist(), found, strict=True):
            kept[row] = example
        return kept
