"""The models and samples of one study, the jobs that it runs on them, and what those have to say."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import api
from feint.core.attack import Attack
from feint.core.chance import mismatch
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.precision import widened
from feint.core.progress import Progress
from feint.core.random import Random, derive
from feint.core.result import Result
from feint.core.settings import Subject
from feint.core.threat import Threat
from feint.evaluation.job import shards
from feint.io import targets
from feint.studies.specimen import Specimen

type Rows = np.ndarray | slice
_ALL = slice(None)
_TRIAL_ROWS = 16


@dataclass(eq=False)
class Bench:
    """A job runs on the first of `specimens` and on every sample, unless it is told otherwise."""

    specimens: list[Specimen]
    data: Data
    limit: int
    seed: int
    progress: Progress
    notes: list[str]
    warnings: list[str]
    failed: bool = False
    _span: tuple[float, float] = (0.0, 1.0)
    _shown: float = 0.0
    _clean: dict[Specimen, Tensor] = field(default_factory=dict)

    @property
    def main(self) -> Specimen:
        return self.specimens[0]

    @cached_property
    def x(self) -> Tensor:
        return self.data.read(self.data.index)

    @cached_property
    def y(self) -> Tensor:
        """The labels, or else the first model's own answers."""
        data = self.data
        if data.labels is not None:
            return torch.tensor(data.labels)
        spans = shards(len(data), self.main.head[0].numel())
        return torch.cat([self.main.judge(data.read(data.index[span])).labels.cpu() for span in spans])

    def keep(self, mask: np.ndarray) -> None:
        """Drop the other samples."""
        self.data, self.y = self.data.take(mask), self.y[mask]
        vars(self).pop("x", None)
        self._clean.clear()

    def class_name(self, number: int) -> str:
        model = self.main.model
        return Subject("", model.classes, True, self.data.class_names, reject=model.reject).class_name(number)

    def class_number(self, name: int | str) -> int:
        if np.ndim(name):
            raise InputError(f"A study takes one class, as a number or a name, not {name!r:.60}.")
        return int(targets.resolve(name, self.data, self.main.model.classes, True))

    def clean(self, specimen: Specimen | None = None) -> Tensor:
        """For each sample, the share of draws on which the clean answer is right."""
        specimen = specimen or self.main
        if specimen not in self._clean:
            ledger = specimen.judge(self.x, self.y)
            self._clean[specimen] = ledger.clean.cpu()
            self.note_errors(specimen, bool(ledger.error.any()))
            if self.data.labels is not None or specimen is not self.main:
                answers = ledger.prediction.cpu().numpy()
                answers = np.where(answers == specimen.model.reject, -1, answers)
                if warning := mismatch(self.y.numpy(), answers, specimen.model.classes):
                    self.warnings.append(self._about(specimen, warning))
        return self._clean[specimen]

    def held(self, x: Tensor, specimen: Specimen | None = None) -> Tensor:
        """For each sample, the share of draws on which it is right when clean, and still so on its row of `x`."""
        return (specimen or self.main).holds(x, self.y) * self.clean(specimen)

    def right(self) -> np.ndarray:
        """The places of the samples that the first model gets right."""
        rows = np.flatnonzero(self.clean().numpy() > 0.5)
        if len(rows) == 0:
            cause = " ".join(self.warnings) or "Check the labels, or raise --limit."
            raise InputError(f"The model gets none of the {len(self.data)} samples right. {cause}")
        return rows

    def evaluate(
        self,
        threat: Threat | Sequence[Threat],
        specimen: Specimen | None = None,
        target: int | None = None,
        rows: Rows = _ALL,
    ) -> Result:
        return self.run(api.evaluate, threat, {"target": target}, specimen, rows)

    def attack(self, threat: Threat, attack: Attack, target: int | None = None, rows: Rows = _ALL) -> Result:
        return self.run(api.attack, threat, {"attack": attack, "target": target}, None, rows)

    def examples(self, threat: Threat, attack: Attack, sources: Sequence[Any]) -> Tensor:
        """An example for every sample, after the whole of `attack` on the `sources` together."""
        return self.run(api.attack, threat, {"attack": attack, "surrogates": sources}).adversarial

    def run(
        self,
        job: Callable[..., Result],
        threat: Threat | Sequence[Threat],
        options: dict[str, Any],
        specimen: Specimen | None = None,
        rows: Rows = _ALL,
    ) -> Result:
        """Call one of the public jobs, and pass on its doubts."""
        specimen = specimen or self.main
        result = job(
            specimen.model, (self.x[rows], self.y[rows]), threat, seed=self.seed, progress=self.tell, **options
        )
        self.note_errors(specimen, result.counts["error"] > 0)
        doubts = [f'"{check.name}" did not hold. {check.meaning}' for check in result.checks if check.doubts]
        said = [note for note in result.notes if note not in self.data.notes]
        self.notes += [self._about(specimen, note) for note in (*doubts, *said)]
        return result

    def note_errors(self, specimen: Specimen, happened: bool) -> None:
        if happened:
            self.failed = True
            text = "The model gave NaN or raised an exception on some samples. Those count as not robust."
            self.warnings.append(self._about(specimen, text))

    def budget(self, threat: Threat, times: float) -> Threat:
        """`threat` if it has a budget. Else it gets so many `times` the distance to a typical sample's example."""
        if threat.eps is not None:
            return threat
        rows = np.random.default_rng(self.seed).permutation(self.right())[:_TRIAL_ROWS]
        with_bar, self._span = self._span, (self._span[0], self._span[0])
        found = self.run(api.evaluate, threat, {"effort": "quick"}, rows=rows).rows.distance
        self._span, found = with_bar, found[np.isfinite(found) & (found > 0)]
        if len(found) == 0:
            raise InputError("No example was found to pick a budget by. Give one with --eps.")
        typical = float(np.median(found))
        picked = replace(threat, eps=min(float(f"{times * typical:.2g}"), self.diameter(threat)))
        factor = "" if times == 1 else f"{times:g} times "
        self.notes.append(
            f"No budget was given. {picked} is {factor}the median distance to an example on a few samples."
        )
        return picked

    def diameter(self, threat: Threat) -> float:
        return threat.diameter(self.main.head[0].numel(), self.main.model.bounds)

    def moved(self, threat: Threat, change: Tensor, rows: Rows = _ALL) -> Tensor:
        """The samples after a change, brought within the bounds and the threat."""
        x = self.x[rows]
        return threat.settle(widened(x) + change, x, self.main.model.bounds)

    def random(self, purpose: str, rows: Rows = _ALL, draw: int | np.ndarray = 0) -> Random:
        """Streams that depend on the seed, on each row's sample and on `draw`, and on nothing else."""
        keys = derive(self.data.index[rows], self.seed, purpose, draw)
        return Random(keys, torch.device("cpu"), widened(self.main.head).dtype)

    def stages(self, items: Sequence[Any]) -> Iterator[Any]:
        """Each of `items`, with an equal part of the stage in hand on the progress bar."""
        start, end = self._span
        for done, item in enumerate(items):
            self._span = (start + (end - start) * done / len(items), start + (end - start) * (done + 1) / len(items))
            self.tell("Studying", 0)
            yield item
        self._span = (end, end)

    def tell(self, stage: str, share: float) -> None:
        start, end = self._span
        self._shown = max(self._shown, start + share * (end - start))
        self.progress(stage, self._shown)

    def _about(self, specimen: Specimen, text: str) -> str:
        return f"{specimen.name}: {text}" if len(self.specimens) > 1 else text
