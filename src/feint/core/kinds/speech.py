"""How results for speech read."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.kinds.base import Kind, Measure
from feint.core.sound import words
from feint.core.text import counted
from feint.core.threats.loudness import Loudness, decibels

if TYPE_CHECKING:
    from feint.core.result import Result

_SHARE = "{:.1%}".format


class Speech(Kind):
    """A record's truth has the `transcript` and the `target`, either of which may be None.

    An answer has the model's `text`, its word `errors`, whether the goal is `met`, and the `change`: the peak of the
    change over that of the clip. It is None where the model failed.
    """

    threats = (Loudness,)
    sample = "clip"
    classifies = False

    def measures(self, result: Result) -> dict[str, Measure]:
        records = result.rows.record
        # Clean first, and then each budget. A failure under attack is a failure at every budget.
        columns = [[record["clean"] for record in records]] + [
            [
                None if status == "error" else r["attacked"][level]
                for r, status in zip(records, result.status, strict=True)
            ]
            for level in range(len(result.threats))
        ]
        lengths = [len(words(reference(record))) for record in records]
        clean, *attacked = (_error_rate(column, lengths) for column in columns)
        measures = {"Word error rate": Measure(clean, attacked, _SHARE)}
        if result.settings.target is not None:
            already, *reached = (float(np.mean([bool(said and said["met"]) for said in column])) for column in columns)
            measures = {"Targets reached": Measure(already, reached, _SHARE), **measures}
        if result.threats[-1].eps is None:
            distortions = [_median_db(result.rows.distance, result.status, columns[-1])]
        else:
            changes = ([said["change"] for said in column if said and said["change"]] for column in columns[1:])
            distortions = [decibels(float(np.median(column or 0))) for column in changes]
        return measures | {"Median distortion": Measure(math.nan, distortions, in_decibels)}

    def verdict(self, result: Result) -> str:
        threat, clips, measures = result.threats[-1], counted(result.samples, "clip"), result.measures
        targeted = result.settings.target is not None
        if threat.eps is None:
            aim, median = (
                "give the target" if targeted else "add a word error",
                measures["Median distortion"].attacked[0],
            )
            if median == math.inf:
                return f"A change to {aim} was found for only {result.counts['broken']:,} of {clips}."
            return f"A change at {in_decibels(median)} is enough to {aim} on half of {clips}."
        if targeted:
            reached = round(measures["Targets reached"].attacked[-1] * result.samples)
            return f"Within {threat}, the model transcribes {reached:,} of {clips} as the target."
        clean, attacked = measures["Word error rate"][:2]
        return (
            f"Under attack within {threat}, the word error rate on {clips} is at least {attacked[-1]:.1%}, "
            f"against {clean:.1%} with no attack."
        )

    def caveat(self, result: Result) -> str:
        caveat = (
            "These figures are what an attack found, not a guarantee: a stronger one may do more harm, or be quieter."
        )
        if result.settings.target is not None:
            return f"{caveat} Only the target counts as a break: with no target, far quieter changes cause errors."
        if result.threats[-1].eps is None:
            return caveat
        return f"{caveat} A clip is broken by one more word error, and its search ends at a rate of 100%."

    def columns(self, result: Result) -> dict[str, list[Any]]:
        records = result.rows.record
        clean, attacked = [r["clean"] or {} for r in records], [r["attacked"][-1] or {} for r in records]
        targets = {} if result.settings.target is None else {"target": [r["truth"]["target"] for r in records]}
        return {
            "transcript": list(map(reference, records)),
            **targets,
            "prediction": [said.get("text", "") for said in clean],
            "adversarial_prediction": [said.get("text", "") for said in attacked],
            "words": [len(words(reference(record))) for record in records],
            "errors": [said.get("errors", math.nan) for said in clean],
            "adversarial_errors": [said.get("errors", math.nan) for said in attacked],
            "db": [decibels(said.get("change", 0)) for said in attacked],
        }


def reference(record: dict[str, Any]) -> str:
    """What errors are counted against: the transcript or, with none, what the model makes of the clean clip."""
    transcript = record["truth"]["transcript"]
    return (record["clean"] or {}).get("text", "") if transcript is None else transcript


def in_decibels(db: float) -> str:
    return f"{db:.1f} dB" if math.isfinite(db) else "no change" if db < 0 else "unknown"


def _error_rate(answers: list[Any], lengths: list[int]) -> float:
    """Errors over words, summed over the clips. Where the model failed, every word is wrong."""
    errors = sum(said["errors"] if said else max(length, 1) for said, length in zip(answers, lengths, strict=True))
    return errors / max(sum(lengths), 1)


def _median_db(distances: np.ndarray, status: np.ndarray, answers: list[Any]) -> float:
    """The level that is enough for half of the clips. One that the model failed on needs none."""
    changes = np.where(np.isinf(distances) & (status != "error"), np.inf, [(s or {}).get("change", 0) for s in answers])
    return decibels(float(np.quantile(changes, 0.5, method="lower")))


KIND = Speech()
