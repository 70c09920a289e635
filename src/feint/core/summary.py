"""A result in words. The terminal, notebooks, JSON and the report all take theirs from here."""

import math
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from feint.core import budgets
from feint.core.chance import mismatch
from feint.core.kinds import ARRAYS
from feint.core.radii import other_radii
from feint.core.reliability import describe_unreliability
from feint.core.statistics import wilson
from feint.core.text import counted, duration, percent, printable

if TYPE_CHECKING:
    from feint.core.result import Result


class Fact(NamedTuple):
    name: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Summary:
    """Plain text in reading order, free of control characters."""

    title: str
    warnings: list[str]
    """What may void the figures."""
    verdict: str
    figures: list[Fact]
    doubts: list[str]
    """The checks of the search that did not hold."""
    caveat: str
    work: list[Fact]
    notes: list[str]
    unreliability: str | None = None
    """The last sentence of the verdict, if the figure is unreliable."""

    @classmethod
    def of(cls, result: Result) -> Self:
        settings = result.settings
        job = settings.attack or (f"{settings.suite} suite" if settings.suite else f"{settings.effort} evaluation")
        job = "randomized smoothing" if settings.smoothing else "certification" if settings.proof else job
        job += f" from {', '.join(settings.surrogates)}" if settings.surrogates else ""
        job += f" towards {_goal(result)}" if _targeted(result) else ""
        unreliability = describe_unreliability(result)
        verdict = result.kind.verdict(result) or (_smoothed_verdict if settings.smoothing else _verdict)(result)
        return cls(
            title=f"{result.subject.name}: {job}, {_format_sample_count(result)}",
            warnings=_warnings(result),
            verdict=f"{verdict} {unreliability}" if unreliability else verdict,
            figures=[*(_figures(result) if result.kind.classifies else ()), *_measures(result)],
            doubts=[
                f'"{check.name}" failed on {check.doubts:,} of {check.tried:,} tried. {check.meaning}'
                for check in result.checks
                if check.doubts
            ],
            caveat=result.kind.caveat(result) or _caveat(result),
            work=_work(result),
            notes=list(result.notes),
            unreliability=unreliability,
        )

    def __post_init__(self) -> None:
        """Escape every string, since those of a stored run come from its files."""
        for name, value in vars(self).items():
            object.__setattr__(self, name, _escape_strings(value))

    def lines(self) -> list[tuple[str, Fact]]:
        """Everything under the title as rows of a table, each with its kind, to style it by."""
        return [
            *(("warning", Fact("Warning", text)) for text in self.warnings),
            *(("figure", fact) for fact in self.figures),
            *([("warning", Fact("Unreliable", self.unreliability))] if self.unreliability else []),
            *(("warning", Fact("In doubt", text)) for text in self.doubts),
            ("note", Fact("", self.caveat)),
            *(("work", fact) for fact in self.work),
            *(("note", Fact("Note", text)) for text in self.notes),
        ]

    def __str__(self) -> str:
        facts = [fact for _, fact in self.lines()]
        width = max(len(fact.name) for fact in facts)
        rows = (f"  {fact.name:{width}}  {fact.value}  {fact.detail}".rstrip() for fact in facts)
        return "\n".join([self.title, *rows])

    def html(self) -> str:
        """A table that takes its colours from the notebook around it."""
        styles = {"warning": "color:#d9480f", "figure": "font-weight:bold", "note": "opacity:.7", "work": ""}
        rows = "".join(
            f'<tr><th style="text-align:left;white-space:nowrap">{escape(fact.name)}</th>'
            f'<td style="text-align:left"><span style="{styles[kind]}">{escape(fact.value)}</span> '
            f'<span style="{styles["note"]}">{escape(fact.detail)}</span></td></tr>'
            for kind, fact in self.lines()
        )
        return f"<div><p><b>{escape(self.title)}</b></p><table>{rows}</table></div>"


def _escape_strings(value: Any) -> Any:
    if isinstance(value, Fact):
        return Fact(*map(printable, value))
    return list(map(_escape_strings, value)) if isinstance(value, list) else value and printable(value)


def _format_sample_count(result: Result) -> str:
    if result.cutoff is None:
        return counted(result.samples, result.kind.sample)
    return f"{result.samples:,} of {counted(result.cutoff.total_samples, result.kind.sample)}"


def _targeted(result: Result) -> bool:
    return result.settings.target is not None


def _has_proofs(result: Result) -> bool:
    """Whether there is a certified accuracy to show: one was asked for, or some came for free."""
    return bool(result.settings.proof or result.settings.prove or result.rows.proved.max() >= 0)


def _goal(result: Result) -> str:
    target = result.settings.target
    return f"class {result.subject.class_name(target)}" if isinstance(target, int) else "the target"


def _spared(result: Result) -> np.ndarray:
    """The samples of their own target class, which no attack is run on."""
    return result.rows.target == result.rows.label


def _warnings(result: Result) -> list[str]:
    rows, warnings = result.rows, []
    if result.cutoff is not None:
        warnings.append(
            f"The run was cut short by {result.cutoff.limit}. The figures cover {_format_sample_count(result)}: a "
            "random subset whose search is complete. With --out, the same command continues the run."
        )
    answers = np.where(rows.prediction == result.subject.reject, -1, rows.prediction)
    checkable = result.subject.labelled and result.kind.classifies
    if checkable and (warning := mismatch(rows.label, answers, result.subject.classes)):
        warnings.append(warning)
    if errors := result.counts["error"]:
        warnings.append(
            f"The model gave NaN or raised an exception on {counted(errors, 'sample')} (the first is row "
            f"{rows.index[rows.status == 'error'][0]}). Those have the status error, and count as not robust."
        )
    if result.exception:
        warnings.append(f"The exception was {result.exception}. With --out, the same command retries those samples.")
    low, high = result.settings.bounds
    return warnings + budgets.warnings(result.threats[-1], (low, high))


def _verdict(result: Result) -> str:
    count, threat, attack = result.samples, result.threats[-1], result.settings.attack or "the search"
    samples, robust = counted(count, "sample"), percent(result.robust_accuracy, count)
    if threat.eps is None:
        aim = f"reach {_goal(result)} on" if _targeted(result) else "fool the model on"
        if math.isinf(result.median_distance):
            return (
                f"{attack[0].upper()}{attack[1:]} could {aim} only {percent(result.success_rate, count)} of {samples}."
            )
        if spared := int(_spared(result).sum()):
            samples = f"the {counted(count - spared, 'sample')} of other classes"
        found = f"A change of {result.median_distance:.4g} in {threat.norm} is enough to {aim} half of {samples}."
        return found + f" On half, no change within {result.median_radius:.4g} does." * (result.median_radius > 0)
    if _targeted(result):
        reached = percent(result.success_rate, count)
        return f"Within {threat}, {attack} reached {_goal(result)} on {reached} of {samples}."
    if result.settings.surrogates:
        kept = "is right" if result.subject.labelled else "keeps its own answer"
        return f"On examples made on other models within {threat}, the model {kept} on {robust} of {samples}."
    share = f"at most {robust}"
    if _has_proofs(result):
        least = percent(result.certified_accuracy, count)
        share = f"at least {least} and {share}" if result.counts["unbroken"] else f"exactly {robust}"
    if not result.subject.labelled:
        return f"Under attack within {threat}, the model keeps its own answer on {share} of {samples}."
    return (
        f"Under attack within {threat}, the model is right on {share} of {samples}, "
        f"against {percent(result.clean_accuracy, count)} with no attack."
    )


def _smoothed_verdict(result: Result) -> str:
    samples, threat = counted(result.samples, "sample"), result.threats[-1]
    kept = f"the smoothed classifier {'is right' if result.subject.labelled else 'keeps its own answer'}"
    if threat.eps is None:
        reach = f"Within {threat.norm} {result.median_radius:.4g}" if result.median_radius else "With no change at all"
        share = "half" if result.median_radius else percent(result.clean_accuracy, result.samples)
    else:
        reach, share = f"Within {threat}", f"at least {percent(result.certified_accuracy, result.samples)}"
    return f"{reach}, {kept} on {share} of {samples}, at {_confidence(result)} for each."


def _confidence(result: Result) -> str:
    return f"{100 * (result.confidence or 1):.12g}% confidence"


def _radius_figures(result: Result) -> list[Fact]:
    rows, threat = result.rows, result.threats[-1]
    others = ", ".join(f"{np.median(radii):.4g} by {name}" for name, radii in other_radii(result).items())
    figures = [Fact(f"Median certified radius, {threat}", f"{result.median_radius:.4g}", others)]
    if exact := int(rows.exact.sum()):
        figures.append(Fact("Known to within 1%", f"{exact:,} of {counted(int(rows.clean.sum()), 'distance')}"))
    return figures


def _figures(result: Result) -> list[Fact]:
    count = result.samples

    def figure(name: str, share: float) -> Fact:
        low, high = (percent(end, count) for end in wilson(share, count))
        return Fact(name, percent(share, count), f"95% interval {low} to {high}")

    figures = [figure("Clean accuracy", result.clean_accuracy)]
    for threat, column in zip(result.threats, result.rows.robust.T, strict=True):
        if result.settings.smoothing:
            if threat.eps is not None:
                figures.append(figure(f"Certified at {_confidence(result)}, {threat}", float(column.mean())))
        elif threat.eps is not None:
            name = "Accuracy under transfer" if result.settings.surrogates else "Robust accuracy"
            figures.append(figure(f"{name}, {threat}", float(column.mean())))
            if _has_proofs(result):
                figures.append(figure(f"Certified accuracy, {threat}", result.certified_at(threat.eps)))
        elif math.isfinite(median := result.median_distance):
            figures.append(Fact(f"Median distance, {threat}", f"{median:.4g}"))
        else:
            figures.append(Fact(f"Median distance, {threat}", "unknown", "half or more have no example"))
    if result.threats[-1].eps is None and result.settings.proof:
        figures += _radius_figures(result)
    if result.settings.attack or _targeted(result):
        figures.append(figure("Target reached" if _targeted(result) else "Success rate", result.success_rate))
    return figures


def _measures(result: Result) -> list[Fact]:
    facts = []
    for name, measure in result.measures.items():
        values, show = [measure.clean, *measure.attacked], measure.show
        details = [f"95% interval {show(low)} to {show(high)}" for low, high in measure.intervals or ()]
        for under, value, detail in zip_longest(["clean", *result.threats], values, details, fillvalue=""):
            if under != "clean" or not math.isnan(measure.clean):
                facts.append(Fact(f"{name}, {under}", show(float(value)), detail))
    return facts


def _caveat(result: Result) -> str:
    if smoothing := result.settings.smoothing:
        return (
            f"These figures are for the model's vote under noise of sigma {smoothing['sigma']:g}, not for the model "
            f"by itself. Each certificate is statistical, and wrong with a chance of at most {smoothing['alpha']:g}. "
            "No attack ran."
        )
    if result.settings.surrogates:
        return (
            "This measures transfer, and is no evaluation of robustness: the examples were made on other models. "
            "An attacker with this model does far better, and evaluate measures that."
        )
    figure = "The distance" if result.threats[-1].eps is None else "Robust accuracy"
    caveat = f"{figure} is an upper bound found by {'one ' if result.settings.attack else ''}attack, not a guarantee."
    if _has_proofs(result):
        proved = "The certified radius" if result.threats[-1].eps is None else "Certified accuracy"
        return f"{caveat} {proved} is a lower bound, proved for each sample."
    if _targeted(result):
        return f"{caveat} Only the target counts as a break: with no target, it may be far lower."
    return caveat


def _work(result: Result) -> list[Fact]:
    def passes(forward: int, backward: int) -> str:
        return f"{counted(backward, 'gradient')} and {counted(forward, 'forward pass')}"

    facts, least, spared = [], result.least_effort, _spared(result)
    if methods := result.broken_by:
        facts.append(Fact("Broken by", ", ".join(f"{name} ({count:,})" for name, count in methods.items())))
    if proofs := result.certified_by:
        facts.append(Fact("Certified by", ", ".join(f"{name} ({count:,})" for name, count in proofs.items())))
    if least is not None and not result.settings.smoothing:
        survivors = counted(int(((result.status == "unbroken") & ~spared).sum()), result.kind.sample)
        facts.append(Fact("Unbroken", f"{survivors}, each after at least {passes(least.forward, least.backward)}"))
    if result.subject.reject is not None:
        name = "Abstained on" if result.settings.smoothing else "Rejected"
        facts.append(Fact(name, f"{counted(result.rejected, 'clean sample')}, counted as wrong"))
    if spared.any():
        facts.append(Fact("Not attacked", f"{counted(int(spared.sum()), 'sample')} of the target class"))
    low, high = result.settings.bounds
    if high - low != 1 and result.subject.kind == ARRAYS:
        facts.append(Fact("Scale", f"inputs run from {low:g} to {high:g}, and changes are measured on that scale"))
    if tried := [check for check in result.checks if check.tried]:
        facts.append(Fact("Checks", f"{sum(not check.doubts for check in tried)} of {len(tried)} hold"))
    if bound := result.audit_bound:
        outcome = f"{bound.broken:,} of {counted(bound.audited, 'random unbroken sample')} fell to independent attacks"
        if bound.max_error:
            points = math.ceil(1000 * bound.max_error) / 10  # rounded up, to remain a bound
            outcome += f"; on the rest they could lower the figure by at most {points:.1f} points (95% confidence)"
        facts.append(Fact("Audit", outcome))
    setup = {"Output": result.subject.output, "Preprocessing": result.subject.preprocessing}
    facts += [Fact(name, sentence) for name, sentence in setup.items() if sentence]
    cost = passes(result.cost.forward, result.cost.backward)
    return [*facts, Fact("Cost", f"{duration(result.seconds)} on {result.settings.device}, {cost}")]
