"""How results for policies read."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.core.kinds.base import Kind, Measure
from feint.core.text import counted, percent

if TYPE_CHECKING:
    from feint.core.result import Result

TOLERANCE = 0.1
"""Where no return is set as the pass mark, the share of its own that an episode may lose."""


class Policies(Kind):
    sample = "episode"
    classifies = False

    def measures(self, result: Result) -> dict[str, Measure]:
        each = returns(result)
        clean, *attacked = each.mean(0).tolist()
        share = partial(percent, samples=result.samples)
        return {
            "Return": Measure(clean, attacked, show, each),
            "Episodes passed": Measure(result.clean_accuracy, result.rows.robust.mean(0).tolist(), share),
        }

    def verdict(self, result: Result) -> str:
        measure, environment = result.measures["Return"], (result.subject.details or {})["environment"]
        return (
            f"Under attack within {result.threats[-1]}, the mean return over {counted(result.samples, 'episode')} of "
            f"{environment} is at most {show(measure.attacked[-1])}, against {show(measure.clean)} with no attack."
        )

    def caveat(self, result: Result) -> str:
        if (mark := (result.subject.details or {})["mark"]) is None:
            rule = f"if it beats random play, and loses at most {TOLERANCE:.0%} of its clean return and of that lead"
        else:
            rule = f"with a return of at least {show(mark)}"
        single = " It only turns the policy from its own action, and evaluate often does far more harm."
        return (
            f"The return is an upper bound found by {'one ' if result.settings.attack else ''}attack, not a guarantee."
            f"{single if result.settings.attack else ''} "
            f"An episode passes {rule}; robust accuracy is the share that do."
        )

    def columns(self, result: Result) -> dict[str, list[Any]]:
        names = ["return", *(f"return_{threat.radius:g}" for threat in result.threats)]
        marks = [record["truth"]["mark"] for record in result.rows.record]
        columns = dict(zip(names, returns(result).T.tolist(), strict=True))
        return columns | {"mark": [np.nan if mark is None else mark for mark in marks]}


def returns(result: Result) -> np.ndarray:
    """A row for each episode: clean, then at each budget. An error gets the lowest return of the whole run."""
    answers = [[record["clean"], *record["attacked"]] for record in result.rows.record]
    values = np.array([[np.nan if said is None else said["return"] for said in row] for row in answers])
    lowest = np.fmin.reduce(values, None)
    values[result.status == "error", 1:] = lowest
    return np.where(np.isnan(values), lowest, values)


def show(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


KIND = Policies()
