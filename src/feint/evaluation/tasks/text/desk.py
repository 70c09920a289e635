"""Answering the questions of many searches at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from feint.attacks.text.draft import Confirm, Score, Search, Slope
from feint.core.goal import Goal
from feint.core.once import once
from feint.core.words import as_tensor
from feint.evaluation.tasks.ledger import TaskLedger
from feint.io.text.classifier import Classifier
from feint.io.text.transformer import Slopes, Transformer
from feint.twin.tokens import Twin, twins

_PROBES, _PROBE_LENGTH = 12, 40


class Estimator:
    """The model for searching: its twins, if it can have any."""

    def __init__(self, model: Classifier, texts: Sequence[str]) -> None:
        self.model = model
        # Fragments lie nearer the boundary than whole texts do, and rounding matters most there.
        starts = (text[start : start + _PROBE_LENGTH] for text in texts for start in (0, _PROBE_LENGTH))
        self._probes = [part for _, part in zip(range(_PROBES), filter(str.strip, starts), strict=False)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_twins"}

    @property
    def tolerance(self) -> float:
        return self._twins[0].tolerance

    def scores(self, texts: Sequence[str]) -> Tensor:
        if isinstance(self.model, Transformer):
            return self.model.estimates(texts, self._twins[0])
        return self.model.scores(texts)

    def slopes(self, texts: Sequence[str], goal: Goal) -> list[Slopes | None]:
        assert isinstance(self.model, Transformer)
        goal = Goal(goal.classes.to(self.model.device), goal.targeted)
        return self.model.slopes(texts, lambda scores, rows: goal[torch.tensor(rows)].gain(scores), self._twins[1])

    @cached_property
    @once
    def _twins(self) -> tuple[Twin, Twin]:
        if not isinstance(model := self.model, Transformer):
            return Twin(), Twin()
        encodings = [encoding for encoding in model.encode(self._probes) if isinstance(encoding, dict)]
        return twins(lambda twin: model.forward(encodings, twin))


class Desk:
    """For one shard. Searches go by the places of their samples."""

    def __init__(self, estimator: Estimator, ledger: TaskLedger, goal: Goal) -> None:
        self._estimator, self._ledger, self._goal = estimator, ledger, goal

    def serve(self, searches: dict[int, Search[Any]], tell: Callable[[float], None]) -> None:
        """Run all to their ends, a question from each at a time."""
        ways: dict[type, Callable[..., Sequence[Any]]] = {
            Score: self._score,
            Slope: self._slope,
            Confirm: self._confirm,
        }
        answers: dict[int, Any] = dict.fromkeys(searches)
        while answers:
            asked: dict[type, dict[int, Any]] = defaultdict(dict)
            for at in sorted(answers):
                with suppress(StopIteration):
                    question = searches[at].send(answers[at])
                    asked[type(question)][at] = question
            answers = {}
            for kind, questions in asked.items():
                answers |= zip(questions, ways[kind](questions), strict=True)
            tell(1 - len(answers) / len(searches))

    def _score(self, questions: dict[int, Score]) -> list[list[float]]:
        places = [at for at, question in questions.items() for _ in question.texts]
        distinct: dict[str, int] = {}
        rows = [distinct.setdefault(text, len(distinct)) for question in questions.values() for text in question.texts]
        scores = self._estimator.scores(list(distinct))[rows]
        margins = -self._goals(places).gain(scores)
        return [part.tolist() for part in margins.split([len(question.texts) for question in questions.values()])]

    def _slope(self, questions: dict[int, Slope]) -> list[Slopes | None]:
        return self._estimator.slopes([question.text for question in questions.values()], self._goals(list(questions)))

    def _confirm(self, questions: dict[int, Confirm]) -> list[bool | None]:
        ledger, texts = self._ledger, {at: as_tensor(question.text) for at, question in questions.items()}
        for method in dict.fromkeys(question.method for question in questions.values()):
            places = [at for at, question in questions.items() if question.method == method]
            ledger.submit(places, [texts[at] for at in places], method, [questions[at].change for at in places])
        examples, best, still_open = ledger.examples, ledger.best, set(ledger.open().tolist())
        return [examples[at].equal(texts[at]) if best[at].met or at in still_open else None for at in questions]

    def _goals(self, places: list[int]) -> Goal:
        return Goal(self._goal.classes[places], self._goal.targeted)
