"""The final check for a task, and the record of what has passed it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from feint.core.ledger import contradiction
from feint.core.result import Rows
from feint.core.threat import Threat
from feint.evaluation.tasks.base import Task, Verdict


@dataclass
class _Entry:
    """One sample."""

    clean: Verdict
    best: Verdict
    example: Tensor
    error: bool
    distance: float = math.inf
    proved: float = -math.inf
    method: str = ""
    change: str = ""
    forward: int = 0
    backward: int = 0
    levels: list[Verdict] = field(default_factory=list)
    """The best at each budget that is done."""

    @property
    def classes(self) -> tuple[int, int, int]:
        """Where answers are no classes, 0 stands for the label and 1 for the goal."""
        return self.clean.classes or (0, int(self.clean.met), -1)


class TaskLedger:
    """The verdicts on one shard, a budget at a time from the smallest. Samples go by their places in the shard."""

    def __init__(self, task: Task, rows: np.ndarray, keys: np.ndarray, threat: Threat) -> None:
        self.rows, self.keys, self.x = rows, keys, task.read(rows)
        self.threat = threat
        """The budget in hand."""
        self.clean = task.judge(rows, self.x)
        self._task = task
        self._entries = [_Entry(v, v, x, math.isnan(v.right)) for v, x in zip(self.clean, self.x, strict=True)]

    @property
    def examples(self) -> list[Tensor]:
        """Each sample's best example, or else its input."""
        return [entry.example for entry in self._entries]

    @property
    def best(self) -> list[Verdict]:
        """The verdicts on `examples`."""
        return [entry.best for entry in self._entries]

    def open(self) -> np.ndarray:
        """The places where an attack can still gain."""
        return np.flatnonzero([self._is_open(entry) for entry in self._entries])

    def submit(
        self, places: Sequence[int] | np.ndarray, examples: Sequence[Tensor], method: str, changes: Sequence[str] = ()
    ) -> None:
        """Check candidates on the user's own model, and keep those that are allowed and do more harm."""
        allowed = []
        for at, example, change in zip(places, examples, changes or [""] * len(places), strict=True):
            example = example.detach().to("cpu", self.x[at].dtype, copy=True)
            distance = self._task.distance(self.threat, example, self.x[at])
            if math.isfinite(distance) and distance <= self.threat.radius:
                allowed.append((at, example, distance, change))
        if not allowed:
            return
        verdicts = self._task.judge(self.rows[[one[0] for one in allowed]], [one[1] for one in allowed])
        for (at, example, distance, change), verdict in zip(allowed, verdicts, strict=True):
            entry = self._entries[at]
            if math.isnan(verdict.right):
                self.fail([at])
            elif self._is_better(entry, verdict, distance):
                entry.best, entry.example, entry.distance = verdict, example, distance
                entry.method, entry.change = method, change

    def charge(self, places: Sequence[int] | np.ndarray, forward: ArrayLike, backward: ArrayLike = 0) -> None:
        """Count a search's passes: one number for all of these places, or one for each."""
        for at, *counts in zip(*np.broadcast_arrays(np.asarray(places, int), forward, backward), strict=True):
            self._entries[at].forward += int(counts[0])
            self._entries[at].backward += int(counts[1])

    def fail(self, places: Sequence[int] | np.ndarray) -> None:
        """The model failed during the search of these samples. Unless they are broken, they are errors."""
        for at in places:
            self._entries[at].error |= not self._is_done(self._entries[at])

    def certify(self, at: int, radius: float, method: str) -> None:
        """Record a proof that the sample keeps its label within `radius`."""
        entry = self._entries[at]
        entry.proved = max(entry.proved, radius)
        entry.method = entry.method if entry.best.met else method

    def conclude(self) -> None:
        """End the budget in hand."""
        for entry in self._entries:
            entry.levels.append(entry.best)

    def close(self) -> Rows:
        """The verdicts as columns."""
        entries, index = self._entries, self._task.index[self.rows]
        for entry, position in zip(entries, index, strict=True):
            if entry.best.met and math.isfinite(entry.distance) and entry.distance <= entry.proved:
                raise contradiction(position)
        label, prediction, target = np.array([entry.classes for entry in entries]).T
        error, met = np.array([(entry.error, entry.best.met) for entry in entries]).T
        clean = np.nan_to_num([entry.clean.right for entry in entries])
        robust = np.nan_to_num([[verdict.right for verdict in entry.levels] for entry in entries])
        proved = np.where(error, -np.inf, [entry.proved for entry in entries])
        needless = np.array([entry.clean.met and not entry.error for entry in entries])
        classifies = entries[0].clean.classes is not None
        wrong = clean == 0 if classifies else needless
        met &= target != label
        status = np.select(
            [error, wrong, met, proved >= self.threat.radius],
            ["error", "misclassified", "broken", "certified"],
            "unbroken",
        )
        found = np.array([entry.distance for entry in entries])
        records = [
            {"truth": self._task.truth(row), "clean": entry.clean.said, "attacked": [v.said for v in entry.levels]}
            for row, entry in zip(self.rows.tolist(), entries, strict=True)
        ]
        return Rows(
            index=index,
            label=label,
            target=target,
            prediction=prediction,
            adversarial_prediction=np.array([(e.best.classes or (0, int(e.best.met)))[1] for e in entries]),
            status=status,
            clean=clean,
            robust=np.minimum(robust, clean[:, None]) * ~error[:, None],
            distance=np.where(needless & met, 0, np.where(met, found, np.inf)),
            margin=np.where(error, np.nan, [entry.best.margin for entry in entries]),
            method=np.array([entry.method for entry in entries]),
            forward=np.array([entry.forward for entry in entries]),
            backward=np.array([entry.backward for entry in entries]),
            proved=proved,
            change=np.array([entry.change for entry in entries]),
            record=np.array(records, object),
        )

    def _is_open(self, entry: _Entry) -> bool:
        label, _, target = entry.classes
        return not (entry.error or self._is_done(entry) or target == label or entry.proved >= self.threat.radius)

    def _is_done(self, entry: _Entry) -> bool:
        return entry.best.met and not self._task.bottomless

    def _is_better(self, entry: _Entry, verdict: Verdict, distance: float) -> bool:
        if entry.error or verdict.met != entry.best.met:
            return verdict.met and not entry.error
        if self._task.partial and self.threat.eps is not None:
            return verdict.margin < entry.best.margin
        return verdict.met and distance < entry.distance and not entry.clean.met
