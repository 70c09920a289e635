"""A classifier of rows, its table, and the search that suits it."""

import math
import re
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.tables import FeatureSearch, RegionApprox, RegionExact
from feint.attacks.tables.querying import Querying
from feint.attacks.tables.question import Answer, Question, Regions
from feint.attacks.tables.space import Space
from feint.core import atomic
from feint.core.attack import Attack
from feint.core.export import csv_text
from feint.core.frames import changes
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.result import Check, Result
from feint.core.threat import Threat
from feint.evaluation.search.efforts import EFFORTS
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.tables.tensors import search_tensors
from feint.io.fingerprint import fingerprint
from feint.io.prepare import describe_steps, list_normalization_steps
from feint.io.tables.estimators import Estimator, Network
from feint.io.tables.table import Table

SECONDS = {"quick": 5, "standard": 60, "thorough": 600}
"""The most that an exact search spends on one sample, by effort."""
_POOL_ENTRIES = 1 << 14
_RIVALS = 64


@dataclass(kw_only=True)
class TableTask(Task):
    model: Estimator | Network
    table: Table
    space: Space
    metric: type[Threat]
    labels: np.ndarray | None
    """Of each sample, as positions among the model's classes."""
    regions: Regions | None
    rivals: np.ndarray
    """Points of the whole table, to set out from."""
    rival_classes: np.ndarray
    """The model's answers on those."""
    attack: Attack | None
    effort: str
    seed: int

    def read(self, rows: np.ndarray) -> list[Tensor]:
        return list(torch.from_numpy(self.table.values[self.index[rows]]))

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.model.borrowed(seed)

    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        answers = np.nan_to_num(self.model.answers(torch.stack(inputs).numpy()), nan=-1).astype(int)
        if self.labels is None:
            labels = np.nan_to_num(self.model.answers(self.table.values[self.index[rows]])).astype(int)
        else:
            labels = self.labels[rows]
        aims = np.broadcast_to(-1 if self.target is None else self.target, len(self.index))[rows]
        return [
            Verdict(
                math.nan if answer < 0 else float(answer == label),
                answer >= 0 and bool(_meets(answer, label, aim)),
                said=answer,
                classes=(label, answer, aim),
            )
            for answer, label, aim in zip(answers.tolist(), labels.tolist(), aims.tolist(), strict=True)
        ]

    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        if example.shape != clean.shape:
            return math.inf
        return float(self.space.distance(self.space.encode(example.numpy()), self.space.encode(clean.numpy())))

    def search(self, ledger: TaskLedger, tell: Progress) -> list[Check]:
        attack, places, space = self.attack, ledger.open(), self.space
        if isinstance(attack, RegionApprox):
            self._approximate(ledger, places, attack.candidates, tell)
            return []
        if isinstance(attack, FeatureSearch):
            self._query(ledger, places, attack.queries, tell)
            return []
        if attack is not None:
            return search_tensors(self, ledger, places, tell)[0]
        checks, enough = list[Check](), False
        if self.regions is not None:
            self._approximate(ledger, places, RegionApprox.candidates, tell)
        elif isinstance(self.model, Network):
            checks, enough = search_tensors(self, ledger, places, tell)
        if not enough or (space.whole & (space.scale > 0)).any():
            rest = places if ledger.threat.eps is None else ledger.open()
            self._query(ledger, rest, EFFORTS[self.effort].queries, tell)
        return checks

    def describe_output(self) -> str:
        if isinstance(self.model, Network):
            return self.model.model.describe_output()
        return "The estimator's predict gives the prediction."

    def describe_preprocessing(self) -> str:
        return describe_steps(list_normalization_steps(self.model.model) if isinstance(self.model, Network) else [])

    def fingerprints(self) -> dict[str, str]:
        rows, texts = self.table.values[self.index], self.table.texts
        # The model may know more categories than the data has, and a run of another model must still compare.
        words = [[str(own[int(code)]) for code in rows[:, at]] for at, own in sorted(texts.items())]
        data = fingerprint((rows, words, self.index, self.labels))
        return {"model": self.model.fingerprint(self.table.values[:64]), "data": data}

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:
        table = self.table
        columns = {name: [_cell(cell) for cell in cells[self.index].tolist()] for name, cells in table.carried.items()}
        for at, values in enumerate(torch.stack(list(examples)).numpy().T.tolist()):
            words = ["False", "True"] if table.types.get(at) == "bool" else table.texts.get(at)
            columns[table.names[at]] = [_cell(value if words is None else words[int(value)]) for value in values]
        if table.labels is not None:
            columns[table.label if table.label not in columns else f"true {table.label}"] = list(
                map(_cell, table.labels[self.index].tolist())
            )
        atomic.write_text(folder / "examples.csv", csv_text([list(columns), *zip(*columns.values(), strict=True)]))

    def origins(self, ledger: TaskLedger, places: np.ndarray) -> np.ndarray:
        return self.space.encode(self.table.values[self.index[ledger.rows[places]]])

    def goals(self, ledger: TaskLedger, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and the targets or -1."""
        labels, _, aims = np.array([ledger.clean[at].classes for at in places], int).reshape(-1, 3).T
        return labels, aims

    def submit(self, ledger: TaskLedger, places: np.ndarray, points: np.ndarray, method: str) -> None:
        rows, clean = self.space.decode(points), self.table.values[self.index[ledger.rows[places]]]
        names, texts = self.table.names, self.table.texts
        words = [
            "; ".join(f"{name} from {old} to {new}" for name, old, new in changes(*pair, names, texts))
            for pair in zip(clean, rows, strict=True)
        ]
        ledger.submit(places, list(torch.from_numpy(rows)), method, words)

    def _ask(
        self,
        ledger: TaskLedger,
        places: np.ndarray,
        solve: Callable[[Question], Answer],
        seconds: float,
        tell: Callable[[float], None],
        method: str | None,
    ) -> list[Answer]:
        """Put a question about each of these samples, and submit the points of the answers."""
        answers = []
        for done, (at, origin, label, aim) in enumerate(
            zip(places, self.origins(ledger, places), *self.goals(ledger, places), strict=True)
        ):
            tell(done / len(places))
            meets = partial(self._meets, ledger, at, label, aim)
            answers.append(solve(Question(origin, label, aim, ledger.threat.radius, meets, time.monotonic() + seconds)))
        for turn in range(max((len(answer.points) for answer in answers), default=0)):
            best = ledger.best
            due = [(at, a) for at, a in zip(places, answers, strict=True) if turn < len(a.points) and not best[at].met]
            for name in sorted({answer.method for _, answer in due}):
                at, points = zip(*((at, a.points[turn]) for at, a in due if a.method == name), strict=True)
                self.submit(ledger, np.array(at), np.array(points), method or name)
        return answers

    def _meets(self, ledger: TaskLedger, at: int, label: int, aim: int, point: np.ndarray) -> bool:
        ledger.charge([at], 1)
        answer = self.model.answers(self.space.decode(point[None]))[0]
        return not math.isnan(answer) and bool(_meets(answer, label, aim))

    def _approximate(self, ledger: TaskLedger, places: np.ndarray, count: int, tell: Progress) -> None:
        def solve(question: Question) -> Answer:
            assert self.regions is not None
            rivals = self.rivals[_meets(self.rival_classes, question.label, question.target)]
            return self.regions.approximate(question, rivals, count)

        name = RegionApprox.__name__
        self._ask(ledger, places, solve, SECONDS[self.effort], partial(tell, name), name)

    def _query(self, ledger: TaskLedger, places: np.ndarray, queries: int, tell: Progress) -> None:
        space, name, size = self.space, FeatureSearch.__name__, max(1, _POOL_ENTRIES // len(self.space.owner))
        for start in range(0, len(places), size):
            tell(name, start / len(places))
            part, examples = places[start : start + size], ledger.examples
            origins, (labels, aims) = self.origins(ledger, part), self.goals(ledger, part)
            known = space.encode(torch.stack([examples[at] for at in part]).numpy())
            starts = np.array([self._starts(*row) for row in zip(origins, known, labels, aims, strict=True)])
            querying = Querying(space, partial(self._gains, labels, aims), ledger.threat.radius, self._reach)
            walk = querying.run(origins, starts, derive(ledger.keys[part], name), queries)
            ledger.charge(part, walk.spent)
            found = np.isfinite(walk.distance) & (walk.distance <= ledger.threat.radius)
            self.submit(ledger, part[found], walk.best[found, 0], name)
            # The model has the last word on the best that fell short, too.
            self.submit(ledger, part[~found], walk.point[~found, 0], name)
            ledger.fail(part[walk.failed])

    def _starts(self, origin: np.ndarray, known: np.ndarray, label: int, aim: int) -> np.ndarray:
        rivals = self.rivals[_meets(self.rival_classes, label, aim)]
        distances = self.space.size(self.space.change(self.space.snap(rivals, origin), origin))
        starts = np.r_[known[None], rivals[distances.argsort(kind="stable")]]
        return starts[np.arange(_RIVALS) % len(starts)]

    @cached_property
    def _reach(self) -> float:
        """A typical distance between samples."""
        space, rivals = self.space, self.rivals
        distances = space.size(space.change(rivals, np.roll(rivals, 1, 0)) * (space.scale > 0))
        return float(np.median(distances[distances > 0])) if distances.any() else 1.0

    def _gains(
        self, labels: np.ndarray, aims: np.ndarray, rows: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs, label, aim = self.space.decode(points), labels[rows, None], aims[rows, None]
        scores = self.model.scores(inputs)
        own = np.where(aim < 0, label, aim)[..., None] == np.arange(scores.shape[-1])
        with np.errstate(invalid="ignore"):
            lead = np.where(own, scores, -math.inf).max(-1) - np.where(own, -math.inf, scores).max(-1)
        answers = scores.argmax(-1) if self.model.agrees else self.model.answers(inputs)
        failed = np.isnan(lead) | np.isnan(answers)
        met = _meets(answers, label, aim) & ~failed
        if self.model.agrees and isinstance(self.model, Estimator) and met.any():
            # Scores are only a guide: an SVM, for one, settles close calls by votes.
            answers = self.model.answers(inputs[met])
            met[met] = _meets(answers, *(np.broadcast_to(c, met.shape)[met] for c in (label, aim))) & ~np.isnan(answers)
        return np.where(failed, math.nan, np.where(aim < 0, -lead, lead)), met


@dataclass(kw_only=True)
class ExactTask(TableTask):
    """For a model whose regions can all be searched."""

    proves = True

    def search(self, ledger: TaskLedger, tell: Progress) -> list[Check]:
        assert self.regions is not None
        places, attack = ledger.open(), self.attack
        seconds = attack.seconds if isinstance(attack, RegionExact) else SECONDS[self.effort]
        method = None if attack is None else attack.name
        answers = self._ask(ledger, places, self.regions.decide, seconds, partial(tell, "exact search"), method)
        for at, answer in zip(places, answers, strict=True):
            if ledger.clean[at].right == 1 and answer.proved >= 0:
                ledger.certify(at, min(answer.proved, ledger.threat.radius), answer.method)
        if attack is None:
            doubted = places[[answer.proved < ledger.threat.radius for answer in answers]]
            self._query(ledger, np.intersect1d(doubted, ledger.open()), EFFORTS[self.effort].queries, tell)
        return []


def _meets(answers: Any, labels: Any, aims: Any) -> Any:
    return np.where(aims < 0, answers != labels, answers == aims)


def _cell(value: Any) -> Any:
    """Numbers as numbers, which a spreadsheet does not take for formulas, and whole ones with no point."""
    if isinstance(value, str) and re.fullmatch(r"-\d+(\.\d+)?", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    return value if isinstance(value, int | float) else str(value)
