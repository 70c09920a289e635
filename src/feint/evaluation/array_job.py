"""A classifier of arrays as a job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from feint import io
from feint.core.attack import Attack
from feint.core.cost import Cost
from feint.core.data import Data
from feint.core.gallery import Exhibit, varied
from feint.core.model import Model
from feint.core.once import once
from feint.core.progress import Progress
from feint.core.result import Examples, Result
from feint.evaluation.gradient_checks import CANDIDATE_COUNT
from feint.evaluation.job import Job, Part
from feint.evaluation.sharding import compute_memory_size
from feint.evaluation.solver import ShardSolver, Tuning
from feint.evaluation.spread.place import kind_of
from feint.evaluation.starts import POOL_SIZE
from feint.evaluation.workload import Workload, estimate_pass_count, estimate_workload

if TYPE_CHECKING:
    from feint.evaluation.runs.spool import Spool
    from feint.evaluation.transfer_sources import Sources


@dataclass(kw_only=True)
class ArrayJob(Job):
    """A classifier of arrays, its data, and the solver to put them through."""

    model: Model
    data: Data
    head: Tensor
    """The first few samples."""
    make_solver: Callable[[Tuning | None], ShardSolver]
    pictures: bool = False
    """Whether a stored run gets its examples as PNG files too."""
    attack: Attack | None = None
    sources: Sources | None = None
    """These two may read the user's files, which a driver must do for its workers."""

    @cached_property
    @once
    def solver(self) -> ShardSolver:
        return self.make_solver(self.tuning)

    @cached_property
    def start_pool(self) -> Tensor | None:
        """As `ShardSolver.start_pool`."""
        if min(map(len, self.layout.spans.values())) >= min(POOL_SIZE, len(self.data)):
            return None
        return self.read_start_pool()

    def read_start_pool(self) -> Tensor:
        return self.data.read(self.data.index[np.sort(self.layout.permutation[:POOL_SIZE])]).clone()

    @cached_property
    def checked_index(self) -> np.ndarray:
        """As `ShardSolver.checked_index`."""
        return self.data.index[self.layout.permutation[:CANDIDATE_COUNT]]

    @property
    def index(self) -> np.ndarray:
        return self.data.index

    @property
    def memory_size(self) -> int:
        return compute_memory_size(self.head[0].numel(), kind_of(self.plan.settings.device))

    @property
    def cost(self) -> Cost:
        return self.model.cost

    def estimate_workload(self) -> Workload:
        access, flops = self.solver.estimate_pass_cost(self.head[0].numel())
        pass_count = estimate_pass_count(self.plan.settings, self.plan.threats, self.attack, access)
        return estimate_workload(self.plan.settings, pass_count, flops)

    def choices(self) -> Tuning:
        return self.solver.tuning if self.tuning is None else self.tuning

    def fingerprints(self) -> dict[str, str]:
        return {"model": io.fingerprint_model(self.model, self.head), "data": io.fingerprint_data(self.data)}

    def exporter(self, result: Result, examples: Iterable[Examples]) -> tuple[str, Callable[[Path], None]] | None:
        def export(folder: Path) -> None:
            # With Pillow, which a job in memory should not wait for.
            from feint.evaluation.quantization import quantize_examples
            from feint.io.png import write_images

            images = quantize_examples(self, result, map(self.data.as_taken, examples))  # type: ignore[arg-type]
            write_images(folder, images, self.data, result.rows.label, self.model.bounds)

        return ("images", export) if self.pictures else None

    def _solve(self, rows: np.ndarray, progress: Progress) -> tuple[Part, Tensor]:
        data, target = self.data, self.plan.settings.target
        x = data.read(data.index[rows])
        self.solver.start_pool, self.solver.checked_index = self.start_pool, self.checked_index
        shard = self.solver.solve(
            x,
            None if data.labels is None else data.labels[rows],
            None if target is None else np.broadcast_to(target, len(data))[rows].copy(),
            data.index[rows],
            progress,
        )
        labels = shard.rows.label
        broken = np.flatnonzero(shard.rows.status == "broken")
        gallery = [
            Exhibit(int(rows[row]), int(labels[row]), x[row].clone(), shard.adversarial[row].clone())
            for row in broken[varied(labels[broken].tolist())].tolist()
        ]
        part = Part(shard.rows, Cost(), 0, shard.checks, list(self.solver.notes), gallery, shard.parameters)
        return part, data.as_given(shard.adversarial)

    def _keep(self, kept: Tensor | Spool | None, rows: np.ndarray, found: Tensor) -> Tensor | Spool:  # type: ignore[override]
        if len(found) == len(self.data):
            return found.contiguous().to(self.data.device)
        if kept is None:
            from feint.evaluation.runs.spool import room_for

            kept = room_for(len(self.data), found, self.data.device)
        if isinstance(kept, Tensor):
            kept[torch.from_numpy(rows)] = found.to(kept.device)
        else:
            kept[rows] = found
        return kept
