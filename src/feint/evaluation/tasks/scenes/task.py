"""What a detector's and a segmenter's answers are judged by."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import io
from feint.attacks.scenes.goals import Mislabel, Miss, SceneGoal, packed, standing
from feint.core.attack import Attack
from feint.core.boxes import Detections, as_record
from feint.core.errors import InputError
from feint.core.failures import record_exception
from feint.core.oracle import out_of_memory
from feint.core.result import Check, Result
from feint.core.segments import agreement, sketch, tally
from feint.core.threat import Threat
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.scenes.search import Search
from feint.evaluation.tasks.scenes.ways import Ways
from feint.io.png import LEVELS, is_image, lies_on_grid
from feint.io.prepare import describe_steps, list_normalization_steps
from feint.io.scenes.album import Album
from feint.io.scenes.export import write_coco
from feint.io.scenes.viewer import Viewer
from feint.io.source import as_array
from feint.io.values import as_inputs
from feint.twin.suppressed import Suppressed

_FAILED = Verdict(math.nan, False)
_PROBES = 4


@dataclass(kw_only=True)
class SceneTask(Task):
    viewer: Viewer
    album: Album
    shapes: list[torch.Size]
    levels: int | None
    attack: Attack | None
    effort: str
    ways: Ways = field(init=False)

    partial = True

    def __post_init__(self) -> None:
        rows = np.arange(min(len(self.index), _PROBES))
        self.ways = Ways(self.viewer, self.scores, [(x, self.goal([row])) for row, x in enumerate(self.read(rows))])

    @abstractmethod
    def scores(self, x: Tensor) -> Tensor:
        """The model's answers as the scores that `goal` reads, with gradients."""

    @abstractmethod
    def goal(self, rows: Iterable[int]) -> SceneGoal:
        """For images of one size."""

    @abstractmethod
    def _verdict(self, row: int, x: Tensor) -> Verdict: ...

    def read(self, rows: np.ndarray) -> list[Tensor]:
        images = (as_inputs(self.album.image(row), self.bounds) for row in rows.tolist())
        return [
            x.to(torch.promote_types(self.viewer.model.dtype or x.dtype, torch.float32)).contiguous() for x in images
        ]

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.viewer.model.borrowed(seed)

    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        """One image at a time, since detectors pad a batch to one size and that changes their answers."""
        verdicts = []
        for row, x in zip(rows.tolist(), inputs, strict=True):
            try:
                with torch.no_grad():
                    verdicts.append(self._verdict(row, x[None].to(self.device)))
            except InputError:
                raise
            except Exception as error:  # whatever the model raises, the image is not robust
                if out_of_memory(error):
                    raise InputError("The model runs out of memory on a single image.") from error
                record_exception(error)
                verdicts.append(_FAILED)
        return verdicts

    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        threat, pair = replace(threat, levels=self.levels), (example[None], clean[None])
        if example.shape != clean.shape or not threat.contains(*pair, self.bounds):
            return math.inf
        if self.levels is not None and not lies_on_grid(example, self.levels, self.bounds):
            return math.inf
        return float(threat.distance(*pair, self.bounds))

    def search(self, ledger: TaskLedger, tell: Callable[[str, float], None]) -> list[Check]:
        search = Search(ledger, replace(ledger.threat, levels=self.levels), self.ways, self.goal, tell)
        checks = search.evaluate(self.effort) if self.attack is None else search.single(self.attack)
        self.notes += [note for note in self.ways.notes if note not in self.notes]
        return checks

    def describe_output(self) -> str:
        return self.viewer.describe_output()

    def describe_preprocessing(self) -> str:
        steps = ["the model's own resize and scaling"] if self.viewer.hosted else []
        return describe_steps(steps + list_normalization_steps(self.viewer.model))

    def fingerprints(self) -> dict[str, str]:
        digest = hashlib.sha256(repr(self.index.tolist()).encode())
        for row in range(len(self.index)):
            (x,) = self.read(np.array([row]))
            digest.update(repr((x.shape, self.truth(row))).encode() + x.numpy().tobytes())
            digest.update(b"" if self.viewer.detects else self.album.mask(row, x.shape[1:]).tobytes())
        return {"model": io.fingerprint_model(self.viewer.model), "data": digest.hexdigest()}

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:
        if self.levels == LEVELS and all(is_image(torch.empty(shape, device="meta")) for shape in set(self.shapes)):
            write_coco(folder, self.album, examples, self.bounds)
            return
        for position, x in zip(self.index, examples, strict=True):
            np.save(folder / f"{position}.npy", x.numpy())


class Detecting(SceneTask):
    def scores(self, x: Tensor) -> Tensor:
        with Suppressed() as suppressed:
            answers = self.viewer.detect(x)
        with torch.autocast(x.device.type, enabled=False):
            rows = torch.stack([packed(found, suppressed.confidence(found["scores"])) for found in answers])
        # An image with no detections has no gradient, which is no failure of the model.
        return rows + 0 * x[:, 0, 0, :1]

    def goal(self, rows: Iterable[int]) -> SceneGoal:
        objects = [self.album.objects(row) for row in rows]
        return Miss(torch.arange(len(objects), device=self.device), objects=objects)

    def truth(self, row: int) -> Any:
        return as_record(self.album.objects(row))

    def _verdict(self, row: int, x: Tensor) -> Verdict:
        (answer,) = self.viewer.detect(x)
        columns = [as_array(answer[name]) for name in Detections._fields]
        if not all(np.isfinite(column).all() for column in columns):
            return _FAILED
        found = Detections.of(*columns)
        score, margin = standing(found, self.album.objects(row))
        return Verdict(score, score == 0, margin, as_record(found))


class Segmenting(SceneTask):
    def scores(self, x: Tensor) -> Tensor:
        return self.viewer.segment(x).flatten(1)

    def goal(self, rows: Iterable[int]) -> SceneGoal:
        return Mislabel.of([self._mask(row) for row in rows], self.device)

    def truth(self, row: int) -> Any:
        counts = tally(*[self._mask(row)] * 2)
        return {name: counts[name] for name in ("classes", "true")}

    def _verdict(self, row: int, x: Tensor) -> Verdict:
        best, classes = self.viewer.segment(x)[0].max(0)
        if not best.isfinite().all():
            return _FAILED
        answer = classes.cpu().numpy()
        counts = tally(answer, self._mask(row))
        score = float(np.nan_to_num(agreement([counts], true_only=True)[0]))
        return Verdict(score, score == 0, score, counts | {"sketch": sketch(answer)})

    def _mask(self, row: int) -> np.ndarray:
        return self.album.mask(row, self.shapes[row][1:])
