"""Text classifiers as people have them, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Access
from feint.core.errors import InputError, brief
from feint.core.failures import record_exception
from feint.core.model import Cost, Model
from feint.core.oracle import out_of_memory
from feint.core.outputs import OutputKey, get_declared_reading, select_output
from feint.io.classes import match
from feint.io.fingerprint import fingerprint

_LOWEST = -1e100


class Classifier(ABC):
    """A model that takes strings. All scores come back on the CPU, with NaN in the rows on which it failed."""

    access: Access = "scores"
    classes: int = 0
    class_names: Sequence[str] | None = None

    def __init__(self, net: Callable[..., Any], device: torch.device) -> None:
        self.net, self.device, self.cost = net, device, Cost()
        self.notes: list[str] = []

    @contextmanager
    def borrowed(self, seed: int = 0) -> Iterator[None]:
        model = Model(self.net)
        model.device = self.device
        with model.borrowed(seed), torch.no_grad():
            yield

    @abstractmethod
    def bind(self, texts: Sequence[str], classes: int, names: Sequence[str] | None) -> None:
        """Learn what it gives for such texts, or say why it cannot be used. The data suggests `classes` and `names`."""

    @abstractmethod
    def scores(self, texts: Sequence[str]) -> Tensor:
        """The user's own model's, shaped (texts, classes), whose `argmax` is its answer."""

    def describe_output(self) -> str:
        reading = "labels" if self.access == "labels" else "scores"
        return f"The model's output is read as the {reading} of {self.classes} classes."

    def reach(self, text: str) -> tuple[int, int]:
        """The stretch of `text` that the model reads."""
        return 0, len(text)

    def fingerprint(self) -> str:
        return fingerprint(self.net)

    def _each[Answer](self, call: Callable[[list[int]], Sequence[Answer]], rows: list[int]) -> list[Answer | Exception]:
        """An answer for each row. A batch that fails is halved, so that an exception stays with its cause."""
        try:
            return list(call(rows))
        except InputError:
            raise
        except Exception as error:
            if len(rows) > 1:
                return self._each(call, rows[: len(rows) // 2]) + self._each(call, rows[len(rows) // 2 :])
            if out_of_memory(error):
                raise InputError("The model runs out of memory on a single text.") from error
            record_exception(error)
            return [error.with_traceback(None)]

    def _table(self, answers: Sequence[Any], width: int) -> Tensor:
        scores = torch.full((len(answers), width), torch.nan, dtype=torch.float64)
        good = [row for row, answer in enumerate(answers) if not isinstance(answer, Exception)]
        if good:
            scores[good] = torch.stack([answers[row] for row in good]).double()
        # The logarithm of a probability of 0 is a proper score, and margins must stay finite.
        return scores.masked_fill_(~scores.amax(1, keepdim=True).isfinite(), torch.nan).clamp_min_(_LOWEST)


def answered(answers: Sequence[Any]) -> list[Any]:
    """Those that are not exceptions, of which there must be some."""
    if good := [answer for answer in answers if not isinstance(answer, Exception)]:
        return good
    raise InputError(f"The model fails on a list of strings ({brief(answers[0])}). Check that it classifies text.")


def rows_of(output: Any, count: int, output_key: OutputKey | None = None) -> Tensor:
    """A model's scores for `count` texts, a row for each."""
    scores = select_output(output, output_key).detach().cpu()
    if scores.ndim == 0 or len(scores) != count or sum(size > 1 for size in scores.shape[1:]) > 1:
        raise InputError(f"The model returns shape {tuple(scores.shape)} for {count} texts, and not (texts, classes).")
    return scores.reshape(count, -1)


class Function(Classifier):
    """Any function of a list of strings that gives logits, probabilities, one score for two classes, or labels."""

    _BATCH = 64

    def __init__(
        self, net: Callable[..., Any], names: Sequence[Any] | None = None, output_key: OutputKey | None = None
    ) -> None:
        super().__init__(net, torch.device("cpu"))
        self._own_names = None if names is None else list(names)
        self._probabilities, self._output_key = False, output_key

    def bind(self, texts: Sequence[str], classes: int, names: Sequence[str] | None) -> None:
        answers = answered(self._ask(texts))
        with self.borrowed(1):
            again = answered(self._ask(texts))
        if isinstance(answers[0], str):
            if names is None and classes:
                raise InputError(f"The model answers {answers[0]!r}, and the labels are numbers. Give them as names.")
            extra = sorted({answer for answer in answers if not match([answer], names or ())})
            if names and len(extra) == len(set(answers)):
                raise InputError(
                    f"The model answers {answers[0]!r}, and the labels are like {names[0]!r}. Use its names."
                )
            self.access, self.class_names = "labels", [*(names or ()), *extra]
            self.classes = max(len(self.class_names), 2)
        else:
            self._learn(torch.stack(answers), classes, texts)
        first, second = self._scores(answers), self._scores(again)
        if first.shape != second.shape or not torch.allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise InputError(
                "The model gives other answers for the same text, and one lucky draw would be no break.\n"
                "Turn its randomness off, or seed it from the text."
            )

    def scores(self, texts: Sequence[str]) -> Tensor:
        return self._scores(self._ask(texts))

    def _learn(self, values: Tensor, classes: int, texts: Sequence[str]) -> None:
        finite = values[values.isfinite().all(1)]
        whole = not values.is_floating_point() or (classes > 2 and bool((finite == finite.round()).all()))
        reading = get_declared_reading(self._output_key)
        if values.shape[1] == 1 and whole and reading is None:
            self.access, self.classes = "labels", max(classes, int(finite.max()) + 1 if len(finite) else 0, 2)
            return
        self.classes = max(values.shape[1], 2)
        self._probabilities = bool(((finite >= 0) & (finite <= 1)).all())
        if values.shape[1] == 1:
            if reading is not None:
                self._probabilities = reading == "probability"
            elif self._probabilities:
                self._probabilities = not self._leaves_unit_interval(texts)
            what = "the probability" if self._probabilities else "the logit"
            self.notes.append(f"The model gives one score for a text, which was read as {what} of class 1.")
        else:
            self._probabilities &= bool(((finite.sum(1) - 1).abs() < 0.02).all())
        if self._own_names is not None and self._own_names != list(range(self.classes)):
            self.class_names = list(map(str, self._own_names))

    def _leaves_unit_interval(self, texts: Sequence[str]) -> bool:
        """Whether a single score is outside [0, 1] on some variant of `texts`, which a probability never is."""
        words = list(dict.fromkeys(word for text in texts for word in text.split()))[: self._BATCH]
        probes = ["", *words, *(" ".join([word] * 16) for word in words)]
        return any(isinstance(score, Tensor) and ((score < 0) | (score > 1)).any() for score in self._ask(probes))

    def _ask(self, texts: Sequence[str]) -> list[Any]:
        def call(rows: list[int]) -> Sequence[Any]:
            self.cost.forward += len(rows)
            output = self.net([texts[row] for row in rows])
            first = output[0] if isinstance(output, list | np.ndarray) and np.ndim(output) and len(output) else None
            if isinstance(first, dict):
                raise InputError(
                    "The model returns a dict for each text. Return its scores, or give the pipeline itself."
                )
            if isinstance(first, str) and len(output) == len(rows):
                return list(map(str, output))
            return rows_of(output, len(rows), self._output_key).unbind()

        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        batches = (order[start : start + self._BATCH] for start in range(0, len(order), self._BATCH))
        answers = dict(zip(order, (answer for rows in batches for answer in self._each(call, rows)), strict=True))
        return [answers[row] for row in range(len(texts))]

    def _scores(self, answers: Sequence[Any]) -> Tensor:
        # The column after the classes stands for every label that is not known.
        width = self.classes + (self.access == "labels")
        return self._table([a if isinstance(a, Exception) else self._row(a) for a in answers], width)

    def _row(self, answer: Tensor | str) -> Tensor:
        if self.access == "labels":
            label = (match([answer], self.class_names or ()) or [-1])[0] if isinstance(answer, str) else float(answer)
            columns = torch.arange(self.classes + 1)
            return (columns == (label if 0 <= label < self.classes else self.classes)) + 0.0 * label
        assert isinstance(answer, Tensor)
        row = answer.double()
        if len(row) == 1:
            if self._probabilities and (row < 0 or row > 1) and row.isfinite():
                raise InputError(
                    f"The model's single score was read as a probability, and it is {float(row):g} for one text. "
                    'Give feint.Model(function, output_key="logit").'
                )
            row = torch.cat([1 - row if self._probabilities else torch.zeros_like(row), row])
        # Near certainty, a change shows in the logarithm long before it does in the probability.
        return row.clamp_min(1e-300).log() if self._probabilities and not (row < 0).any() else row
