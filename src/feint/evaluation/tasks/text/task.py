"""A text classifier with its texts."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.attacks.text.base import Rewriter
from feint.attacks.text.draft import Draft
from feint.attacks.text.rules import Rules
from feint.core.export import csv_text
from feint.core.goal import Goal
from feint.core.result import Check, Result
from feint.core.threat import Threat
from feint.core.threats.wording import Edits, Words
from feint.core.words import as_tensor, as_text
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.text.desk import Desk, Estimator
from feint.evaluation.tasks.text.schedule import Schedule
from feint.io.fingerprint import fingerprint
from feint.io.prepare import describe_steps
from feint.io.text.classifier import Classifier
from feint.io.text.lexicon import Lexicon

_SURVEYED = 256


@dataclass(kw_only=True)
class TextTask(Task):
    """A sample is the code points of a text."""

    model: Classifier
    texts: list[str]
    labels: np.ndarray | None
    lexicon: Lexicon | None
    attack: Rewriter | None
    effort: str
    _own: dict[int, int] = field(default_factory=dict)
    """The model's answers on clean texts, which stand in where there are no labels."""

    def __post_init__(self) -> None:
        self._estimator = Estimator(self.model, self.texts)

    def read(self, rows: np.ndarray) -> list[Tensor]:
        return [as_tensor(self.texts[row]) for row in rows]

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.model.borrowed(seed)

    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        texts = list(map(as_text, inputs))
        scores = self.model.scores(texts)
        answers = scores.argmax(1).where(~scores.isnan().any(1), -1).tolist()
        for row, text, answer in zip(rows.tolist(), texts, answers, strict=True):
            if text == self.texts[row]:
                self._own[row] = max(answer, 0)
        goal = self._goal(rows)
        aims = goal.classes.tolist() if goal.targeted else [-1] * len(rows)
        parts = zip(
            self._labels(rows), answers, aims, goal.met(scores).tolist(), goal.gain(scores).tolist(), strict=True
        )
        return [
            Verdict(math.nan, False, classes=(label, -1, aim))
            if answer < 0
            else Verdict(float(answer == label), met, -gain, answer, (label, answer, aim))
            for label, answer, aim, met, gain in parts
        ]

    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        if isinstance(threat, Edits):
            return threat.between(as_text(example), as_text(clean))
        assert isinstance(threat, Words)
        return threat.between(as_text(example), as_text(clean), self.lexicon.similarity if self.lexicon else _unlike)

    def search(self, ledger: TaskLedger, tell: Callable[[str, float], None]) -> list[Check]:
        assert isinstance(ledger.threat, Words | Edits)
        texts = {at: self.texts[ledger.rows[at]] for at in ledger.open().tolist()}
        reaches = {at: self.model.reach(text) for at, text in texts.items()}
        rules = Rules(ledger.threat, self.lexicon, [text[slice(*reaches[at])] for at, text in texts.items()])
        tolerance = self._estimator.tolerance
        drafts = {
            at: Draft(text, reaches[at], rules, int(ledger.keys[at]), ledger.clean[at].margin, tolerance)
            for at, text in texts.items()
        }
        desk = Desk(self._estimator, ledger, self._goal(ledger.rows))
        if (attack := self.attack) is not None:
            searches = {
                at: draft.run(attack.name, attack.rewrite(draft), attack.queries) for at, draft in drafts.items()
            }
            desk.serve(searches, lambda share: tell(attack.name, share))
            checks = []
        else:
            labels = self._labels(ledger.rows)
            known = ledger.rows
            if self.labels is not None:  # data that is sorted by class leaves only one in a shard
                known = np.union1d(known, np.linspace(0, len(self.texts) - 1, _SURVEYED, dtype=int))
            sample = [self.texts[row] for row in known]
            schedule = Schedule(rules, self.model.access, self.effort, sample, self._labels(known))
            searches = {at: schedule.search(draft, labels[at]) for at, draft in drafts.items()}
            desk.serve(searches, lambda share: tell("Rewriting", share))
            checks = schedule.checks()
        ledger.charge(list(drafts), *np.array([(draft.forward, draft.backward) for draft in drafts.values()]).T)
        return checks

    def describe_output(self) -> str:
        return self.model.describe_output()

    def describe_preprocessing(self) -> str:
        return describe_steps(["the model's tokenizer"] if hasattr(self.model, "tokenizer") else [])

    def fingerprints(self) -> dict[str, str]:
        return {"model": self.model.fingerprint(), "data": fingerprint((self.texts, self.index, self.labels))}

    def truth(self, row: int) -> int:
        return self._labels(np.array([row]))[0]

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:
        rows = result.rows
        columns = {
            "index": rows.index.tolist(),
            "text": list(map(as_text, examples)),
            "label": rows.label.tolist(),
            "prediction": rows.adversarial_prediction.tolist(),
            "status": rows.status.tolist(),
            "original": self.texts,
        }
        records = list(zip(*columns.values(), strict=True))
        (folder / "texts.csv").write_text(csv_text([list(columns), *records]), encoding="utf-8", newline="")
        # The CSV file is made safe for spreadsheets, which alters a text that starts like a formula or has line breaks.
        lines = (json.dumps(dict(zip(columns, record, strict=True))) + "\n" for record in records)
        (folder / "texts.jsonl").write_text("".join(lines), encoding="utf-8")

    def _labels(self, rows: np.ndarray) -> list[int]:
        return [self._own[row] for row in rows.tolist()] if self.labels is None else self.labels[rows].tolist()

    def _goal(self, rows: np.ndarray) -> Goal:
        if self.target is None:
            return Goal(torch.tensor(self._labels(rows)))
        return Goal(torch.tensor(np.broadcast_to(self.target, len(self.texts))[rows]), targeted=True)


def _unlike(old: str, new: str) -> float:
    return -1
