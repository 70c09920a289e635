"""Fitting a detector on one part of the data, and calibrating it on another."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.defenses.base import Detector, Seen
from feint.defenses.detectors.calibration import Calibration
from feint.defenses.fitted.base import Fitted
from feint.defenses.fitted.layers import hidden_layers
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import positive

_HELD_SHARE, _MOST_HELD, _LEAST_HELD = 0.4, 4000, 40
_ALARMS = 20
"""How many false positives to expect at least, if the data allows, among the samples that set the threshold."""
_ATTACKED, _STEPS = 500, 10


class Calibrated(Fitted, Detector):
    """A detector whose threshold rejects `false_positive_rate` of held-out clean samples."""

    def __init__(self, false_positive_rate: float = 0.05) -> None:
        super().__init__()
        self.false_positive_rate = positive(self, "false_positive_rate", false_positive_rate, below=1)

    @property
    def layers(self) -> Sequence[str]:  # type: ignore[override]
        return self.facts.get("layers", ())

    @property
    def calibration(self) -> Calibration:
        """The false-positive rate that it achieved, and its ROC curve against an attacker who ignores it."""
        self.require_fitted()
        return Calibration(**self.facts["calibration"])

    def _choose(self, hidden: list[str]) -> list[str]:
        """The layers to read, given the classifier's hidden ones."""
        return []

    def _train(self, lesson: Lesson) -> None:
        """Learn all that `score` needs."""
        raise NotImplementedError

    def _read(self, seen: Seen) -> list[Tensor]:
        """The outputs of its layers. Where the classifier shows none, its scores stand in."""
        return seen.activations or [seen.scores]

    def _measure(self, lesson: Lesson, measure: Callable[[Seen], Tensor]) -> tuple[Tensor, Tensor]:
        """`measure` on each clean sample, and their labels."""
        with torch.no_grad():
            parts = [(measure(lesson.classifier.see(x, self)), y) for x, y, _ in lesson.batches("Measuring")]
        return torch.cat([values for values, _ in parts]), torch.cat([y for _, y in parts])

    def _measure_attacked(self, lesson: Lesson, measure: Callable[[Seen], Tensor]) -> Tensor:
        """`measure` on the examples of an attacker who ignores the detector."""
        with torch.no_grad():
            return torch.cat([measure(lesson.classifier.see(x, self)) for x in _examples(lesson)])

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        lesson, held_out = self._divide(lesson, held_out)
        x = lesson.read(np.arange(2))[0]
        self.facts["layers"] = lesson.layers = held_out.layers = self._choose(hidden_layers(lesson.classifier, x))
        with lesson.classifier.watching(self.layers) as outputs, torch.no_grad():
            lesson.classifier(x)
        for layer, output in zip(self.layers, outputs, strict=True):
            if output.ndim < 2 or len(output) != len(x):
                raise InputError(f"The layer {layer!r} gives no row for each sample. Name another.")
        # Before the long work, a refusal if there is nothing to detect.
        next(_examples(lesson[:_ATTACKED].during(0, 0)))
        self._train(lesson.during(0, 0.85))
        self._calibrate(held_out.during(0.85, 1))

    def _divide(self, lesson: Lesson, held_out: Lesson | None) -> tuple[Lesson, Lesson]:
        """The samples to learn from, and those to calibrate on."""
        rate = self.false_positive_rate
        least, most = max(2 * math.ceil(1 / rate), _LEAST_HELD), max(2 * math.ceil(_ALARMS / rate), _MOST_HELD)
        if held_out is None:
            count = min(int(_HELD_SHARE * len(lesson)), most)
            lesson, held_out, wanted = lesson[count:], lesson[:count], f"{math.ceil(least / _HELD_SHARE):,} samples"
        else:
            held_out = replace(held_out[:most], progress=lesson.progress)
            wanted = f"{least:,} held-out samples, and {_LEAST_HELD} to learn from"
        if len(held_out) < least or len(lesson) < _LEAST_HELD:
            raise InputError(f"A false-positive rate of {100 * rate:g}% takes at least {wanted}. Give more data.")
        return lesson, held_out

    def _calibrate(self, held_out: Lesson) -> None:
        scores, _ = self._measure(held_out.during(0, 0.4), self.score)
        half = len(scores) // 2
        attacked = self._measure_attacked(held_out[half : half + _ATTACKED].during(0.4, 1), self.score)
        if not (scores.isfinite().all() and attacked.isfinite().all()):
            raise InputError(f"{self.name}'s score is not finite on some samples. Check the model's outputs for NaN.")
        setting, clean, adversarial = (part.cpu().numpy() for part in (scores[:half], scores[half:], attacked))
        found = Calibration.of(self.false_positive_rate, setting, clean, adversarial, str(held_out.threat))
        self.facts["calibration"] = found.to_dict()
        self.threshold.fill_(found.threshold)
        self.scale.fill_(float(scores.std()) or 1)


def named(layers: Sequence[str] | str | int | None) -> list[str] | None:
    """The user's choice of layers as names. On the command line, `+` joins several."""
    if layers is None:
        return None
    names = [str(name) for name in (layers if isinstance(layers, list | tuple) else str(layers).split("+"))]
    if not names:
        raise InputError("Name at least one layer, or leave the choice to the detector.")
    return names


def _examples(lesson: Lesson) -> Iterator[Tensor]:
    """Batches of the PGD examples that turn a right answer of the classifier into a wrong one."""
    model, none = lesson.classifier, True
    for x, y, keys in lesson.batches("Attacking"):
        found = lesson.attack(x, y, keys, _STEPS)
        with torch.no_grad():
            fooled = (model(x).argmax(1) == y) & (model(found).argmax(1) != y)
        if fooled.any():
            none = False
            yield found[fooled]
    if none:
        raise InputError(
            f"PGD at {lesson.threat} turned no right answer wrong on {len(lesson)} samples, so there is nothing "
            "to detect. Check the labels, or raise the budget."
        )
