"""What a job does with a shard: borrow the model and, for a search, open a ledger and close it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from feint.core.attack import Access
from feint.core.cost import Cost
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.result import Check, Shard
from feint.core.threat import Threat
from feint.evaluation.starts import PooledLedger
from feint.evaluation.workload import estimate_opaque_flops, is_opaque
from feint.twin import Views
from feint.twin.under import views_under

Tuning = dict[str, Any]
_MISLED = "The search's stand-in for the model disagreed with it, so the survivors were searched again without."


@dataclass(frozen=True)
class Batch:
    """The samples of one shard."""

    x: Tensor
    labels: np.ndarray | None
    targets: np.ndarray | None
    index: np.ndarray
    keys: np.ndarray
    """What each one's random draws derive from."""


class ShardSolver(ABC):
    """A model, its threats and a method, set up once and then given one shard at a time."""

    start_pool: Tensor | None = None
    """A random sample of the job's data, where its shards are too small to supply starting points."""
    checked_index: np.ndarray | None = None
    """The source positions of a random sample of the job's data, on which a single attack checks the gradients."""

    def __init__(self, model: Model, threats: Sequence[Threat], x: Tensor, seed: int, tuning: Tuning | None) -> None:
        """`x` is a few samples, to study the model on. `tuning` is the choices of a run to resume."""
        self._model, self._threats, self._seed = model, [threat.digital for threat in threats], seed
        with model.borrowed(seed):
            self._views = views_under(threats[-1], model, x, tuning)
        self.notes = list(self._views.notes)
        """What it found out about the model and did about it, in sentences for the user."""
        self.tuning = self._views.tuning
        """How it chose to run the model, as JSON. The same choices give the same results."""

    @property
    def model(self) -> Model:
        return self._model

    def copy_with_levels(self, levels: int) -> Self:
        """Return a solver that shares this one's set-up, and searches on a grid of `levels` values."""
        solver = copy.copy(self)
        solver._threats = [replace(threat, levels=levels) for threat in self._threats]
        return solver

    def estimate_pass_cost(self, value_count: int) -> tuple[Access, float]:
        """Return what the model reveals, and the FLOPs of one answer for a sample of `value_count` values."""
        views: Views | None = vars(self).get("_views")  # a transfer attack does not study the model
        if views is None:
            return "gradients", estimate_opaque_flops(value_count)
        assumed_flops = estimate_opaque_flops(value_count) if is_opaque(views._recording) else 0
        return views.access, max(views.flops, assumed_flops) * views.plain.draws

    def solve(
        self,
        x: Tensor,
        labels: np.ndarray | None,
        targets: np.ndarray | None,
        index: np.ndarray,
        progress: Progress,
    ) -> Shard:
        """The outcome for these samples. It depends on them and the seed alone, not on earlier shards."""
        model = self._model
        before, keys = replace(model.cost), derive(index, self._seed)
        with model.borrowed(int(keys[0])):
            shard = self._decide(Batch(x.to(model.device), labels, targets, index, keys), progress)
        shard.cost = Cost(model.cost.forward - before.forward, model.cost.backward - before.backward)
        return shard

    @abstractmethod
    def _decide(self, batch: Batch, progress: Progress) -> Shard:
        """The outcome but for its cost, with the model borrowed."""


class Solver(ShardSolver):
    """One that searches for examples, and puts them through the final check."""

    def _decide(self, batch: Batch, progress: Progress) -> Shard:
        views = self._views
        ledger_type = Ledger if self.start_pool is None else PooledLedger
        ledger = ledger_type(views.exact, self._threats, batch.x, batch.labels, batch.targets, random=views.random)
        if isinstance(ledger, PooledLedger) and self.start_pool is not None:
            ledger.pool = self.start_pool
        checks = self._search(ledger, batch.keys, progress)
        return Shard(ledger.close(batch.index), ledger.adversarial.cpu(), Cost(), checks, ledger.parameters)

    def _wary(self) -> Views:
        """The views to search again with, after the usual ones called a break what the model did not."""
        if _MISLED not in self.notes:
            self.notes.append(_MISLED)
        return self._views.wary

    @abstractmethod
    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        """Submit candidates to `ledger`, and return the checks made on the search."""
