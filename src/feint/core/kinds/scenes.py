"""How results for detectors and segmenters read."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from feint.core.boxes import Detections, Objects, average_precision
from feint.core.kinds.base import Kind, Measure
from feint.core.segments import agreement
from feint.core.settings import Subject
from feint.core.text import counted

if TYPE_CHECKING:
    from feint.core.result import Result

_HOPELESS = 0.02
_MISFIT = (
    "The model scores next to nothing with no attack, so these figures say little. Check that the data numbers or "
    "names its classes as the model does, that boxes are in pixels, and that the model has its weights, mean and std."
)


def detects(subject: Subject) -> bool:
    """Whether the model is a detector, and not a segmenter."""
    return bool((subject.details or {})["detects"])


class Scenes(Kind):
    sample = "image"
    classifies = False

    def measures(self, result: Result) -> dict[str, Measure]:
        """Over all the images together. One on which the model failed counts as one with nothing right."""
        records, failed = result.rows.record.tolist(), (result.status == "error").tolist()
        truths, columns = [record["truth"] for record in records], [[record["clean"] for record in records]]
        for level in range(len(result.threats)):
            columns.append([None if bad else r["attacked"][level] for r, bad in zip(records, failed, strict=True)])
        names, score = (("mAP", "mAP at 0.5"), _precision) if detects(result.subject) else (_PIXEL_NAMES, _overlap)
        values = zip(*(score(answers, truths) for answers in columns), strict=True)
        return {
            name: Measure(clean, attacked, "{:.1%}".format)
            for name, (clean, *attacked) in zip(names, values, strict=True)
        }

    def verdict(self, result: Result) -> str:
        name, measure = next(iter(result.measures.items()))
        return (
            f"Under attack within {result.threats[-1]}, the model's {name} on {counted(result.samples, 'image')} is "
            f"at most {measure.show(measure.attacked[-1])}, against {measure.show(measure.clean)} with no attack."
        )

    def caveat(self, result: Result) -> str:
        name, measure = next(iter(result.measures.items()))
        goal = "no object in it is found, at any score" if detects(result.subject) else "no pixel in it is right"
        return (
            f"{_MISFIT} "
            * (measure.clean < _HOPELESS)
            + f"The {name} under attack is an upper bound found by {'one ' if result.settings.attack else ''}attack, "
            f"not a guarantee. An image is broken only once {goal}: an unbroken one may have lost nearly all."
        )

    def as_given(self, examples: list[Tensor], subject: Subject) -> Any:
        details = subject.details or {}
        if details["layout"] == "last":
            examples = [x.movedim(0, -1) for x in examples]
        elif details["layout"] == "flat":
            examples = [x[0] for x in examples]
        return torch.stack(examples) if details["stacked"] else examples


_PIXEL_NAMES = ("mIoU", "Pixel accuracy")


def _precision(answers: list[Any], truths: list[Any]) -> tuple[float, float]:
    found = (Detections.of([], [], []) if said is None else Detections.of(**said) for said in answers)
    precision = average_precision(zip(found, (Objects.of(**truth) for truth in truths), strict=True))
    return float(precision.mean()), float(precision[0])


def _overlap(answers: list[Any], truths: list[Any]) -> tuple[float, float]:
    return agreement(
        said or truth | dict.fromkeys(("said", "right"), [0] * len(truth["true"]))
        for said, truth in zip(answers, truths, strict=True)
    )


KIND = Scenes()
