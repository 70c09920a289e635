"""Reprogramming a model, and scoring it on images of the new task that the frame was not fitted on."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint import io
from feint.attacks.fitted import Reprogram
from feint.attacks.fitted.scope import Scope
from feint.core import atomic
from feint.core.claim import refuse_symbolic_links
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.goal import predictions
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.statistics import wilson
from feint.core.text import counted, percent
from feint.core.threat import Bounds
from feint.evaluation.fitted import FILE
from feint.evaluation.held_out import origins, split
from feint.evaluation.request import Location, Numbers
from feint.io.paths import at_home
from feint.io.values import chunks

FORMAT = 1
_SUMMARY = "summary.json"


@dataclass(frozen=True, eq=False, repr=False)
class Reprogrammed:
    """How well a frozen model does a new task inside a fitted frame. An answer of -1 is a failure, and is wrong."""

    fitted: Reprogram
    index: np.ndarray
    """Each scored sample's position in the data."""
    labels: np.ndarray
    predictions: np.ndarray
    blank_predictions: np.ndarray
    """The answers inside a grey frame, with the same classes."""
    notes: list[str] = field(default_factory=list)

    @property
    def samples(self) -> int:
        return len(self.index)

    @property
    def accuracy(self) -> float:
        return float((self.predictions == self.labels).mean())

    @property
    def blank_accuracy(self) -> float:
        return float((self.blank_predictions == self.labels).mean())

    @property
    def chance(self) -> float:
        """The accuracy of always giving the commonest class."""
        return float(np.bincount(self.labels).max() / self.samples)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("samples", "accuracy", "blank_accuracy", "chance", "notes")}
        interval = list(wilson(self.accuracy, self.samples))
        return figures | {"interval": interval, "mapping": self.fitted.mapping.tolist(), "method": asdict(self.fitted)}

    def __repr__(self) -> str:
        count = self.samples
        low, high = (percent(end, count) for end in wilson(self.accuracy, count))
        rows = [
            ("Accuracy on the new task", f"{percent(self.accuracy, count)}  95% interval {low} to {high}"),
            ("With a grey frame", percent(self.blank_accuracy, count)),
            ("By chance", percent(self.chance, count)),
            *(("Note", note) for note in self.notes),
        ]
        return "\n".join([f"Reprogram, {counted(count, 'sample')}", *(f"  {name:24}  {text}" for name, text in rows)])


@lock_process_state()
def reprogram(
    model: Any,
    data: Any,
    method: Reprogram | Location | None = None,
    *,
    fit_data: Any = None,
    seed: int = 0,
    out: Location | None = None,
    device: str | torch.device | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    progress: bool | Progress = False,
) -> Reprogrammed:
    """Make the frozen `model` classify `data`, the small labelled images of another task.

    `method` is `feint.attacks.Reprogram()` unless given, and may be fitted or a saved file. The other arguments are
    those of `attack`.
    """
    method = Reprogram.load(method) if isinstance(method, str | os.PathLike) else method or Reprogram()
    if not isinstance(method, Reprogram):
        raise InputError(f"The method looks like feint.attacks.Reprogram(size=64), not {method!r:.60}.")
    method = method if method.fitted else replace(method)
    loaded = io.load_model(
        model,
        weights=weights,
        weights_key=weights_key,
        output_key=output_key,
        bounds=bounds,
        mean=mean,
        std=std,
        device=device,
    )
    model, data = method.prepare(loaded, data, limit, seed, device)
    extra = None if fit_data is None else method.prepare(loaded, fit_data, None, seed, device)[1]
    lessons, scored, notes = split(method, data, extra, Scope.of(model, data, method.usual_threat, None), seed)
    folder = None if out is None else at_home(out)
    if folder is not None:
        identity = {"model": io.fingerprint_model(model), "data": io.fingerprint_data(scored), "seed": int(seed)}
        _claim(folder, {"format": FORMAT, **identity, **asdict(method), **origins(method, lessons)})
    if not method.fitted and folder and (folder / FILE).exists():
        method.adopt(Reprogram.load(folder / FILE))
    elif not method.fitted:
        with listening(progress) as listener:
            method.teach(model, lessons, seed, listener)
    if folder is not None:
        method.export(folder)
        method.save(folder / FILE)
    assert scored.labels is not None
    framed, blank = _answers(method, model, scored, seed)
    outcome = Reprogrammed(method, scored.index, scored.labels, framed, blank, notes)
    if folder is not None:
        atomic.write_text(folder / _SUMMARY, json.dumps(outcome.to_dict(), indent=1) + "\n")
    return outcome


def _answers(method: Reprogram, model: Model, data: Data, seed: int) -> np.ndarray:
    """The task's classes from the user's own model, inside the fitted frame and inside a grey one."""
    oracle, parts = Oracle.exact(model), []
    with model.borrowed(seed):
        for positions in chunks(data.index, method.channels * method.learned.scope.canvas[0] ** 2):
            x = data.read(positions).to(model.device)
            scores = torch.stack([method.read(oracle.scores(part)) for part in (method.apply(x), method.blank(x))])
            parts.append(predictions(scores).cpu().numpy())
    return np.concatenate(parts, 1)


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    """Take a new or empty folder, or one that holds this very job."""
    record, text = folder / "reprogram.json", json.dumps(identity, indent=1) + "\n"
    if record.is_file() and _holds_identity(record, identity):
        refuse_symbolic_links(folder)
        return
    if folder.exists() and (not folder.is_dir() or any(path.suffix != atomic.SUFFIX for path in folder.iterdir())):
        raise InputError(f"{folder} holds other files, or a run with other settings. Choose a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    atomic.write_text(record, text)


def _holds_identity(record: Path, identity: dict[str, Any]) -> bool:
    try:
        return json.loads(record.read_bytes()) == identity
    except ValueError, RecursionError:
        return False
