"""Curriculum adversarial training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.training.adversarial import PGD
from feint.training.batch import Batch, select
from feint.training.methods.batches import chance


@dataclass(eq=False)
class Curriculum(PGD):
    """PGD training whose attack grows from one step to `steps`, by the share `until` of the run (Cai et al. 2018).

    Against forgetting, half of each batch repeats a lesson drawn from those so far, down to the clean samples.
    The paper puts all of them in each batch, moves on when validation accuracy stalls, and also quantises the
    inputs at test time.
    """

    paper = "Cai et al. 2018"

    until: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("until", 1e-6, 1)

    def lesson(self, share: float) -> int:
        """How many steps the attack has reached."""
        return min(max(math.ceil(self.steps * share / self.until), 1), self.steps)

    def examples(self, batch: Batch) -> Tensor:
        current = self.lesson(batch.share)
        earlier = int(chance(batch).integers(current + 1))
        halves = np.array_split(np.arange(len(batch.x)), 2)
        parts = zip(halves, (current, earlier), strict=True)
        return torch.cat([self._attacked(select(batch, rows), steps) for rows, steps in parts if len(rows)])

    def _attacked(self, batch: Batch, steps: int) -> Tensor:
        if steps == 0:
            return batch.x
        # Every lesson takes steps of one length, so that the early ones are weak.
        step_size = self.step_size or 2.5 * (self.threat or batch.threat).radius / self.steps
        return PGD(self.threat, steps, step_size or None).examples(batch)
