"""The check of a run on any other kind of model."""

from dataclasses import replace

import numpy as np

from feint.attacks.methods import METHODS
from feint.core.errors import InputError
from feint.core.result import Result
from feint.evaluation.request import Request
from feint.evaluation.runs.audit.findings import Audit, Finding, for_each, recognise
from feint.evaluation.runs.folder import Folder
from feint.evaluation.tasks.base import Task, Verdict


def check_task(folder: Folder, result: Result, request: Request) -> Audit:
    task, rows, threat = _reopened(result, request), result.rows, result.threats[-1]
    findings = recognise(folder, task.fingerprints())
    if not findings[-1].holds:
        return Audit(findings)
    distance, before, after = _judged(folder, task, result)
    clean, right = (np.nan_to_num([verdict.right for verdict in verdicts]) for verdicts in (before, after))
    scored, met = rows.status != "error", np.array([verdict.met for verdict in after])
    robust, allowed = np.minimum(clean, right) * scored, np.isfinite(distance) & (distance <= threat.radius)

    def reported(name: str, same: np.ndarray) -> Finding:
        return for_each(rows, name, scored & ~same, "all as reported", "not as reported on")

    findings += [
        for_each(rows, "Examples", ~allowed, f"all within {threat}", "outside the bounds or the budget on"),
        reported("Clean answers", np.isclose(clean, rows.clean)),
        reported("Answers under attack", np.isclose(robust, rows.robust[:, -1])),
        for_each(rows, "Breaks", (rows.status == "broken") & ~met, "all as reported", "the goal is not met on"),
    ]
    if threat.eps is None:  # any example is allowed, and its distance is the figure
        findings.append(reported("Distances", (distance == 0) | np.isclose(distance, rows.distance, atol=0)))
    elif not task.partial:  # otherwise only the largest budget's examples are kept
        findings += [
            reported(f"Answers within {budget}", np.where(distance <= budget.radius, robust, clean) == stored)
            for budget, stored in zip(result.threats[:-1], rows.robust.T, strict=False)
        ]
    if task.bottomless:
        findings.append(reported("Figures", np.isclose([verdict.margin for verdict in after], rows.margin)))
    return Audit(findings + _measures(result, before, after), float(clean.mean()), float(robust.mean()))


def _reopened(result: Result, request: Request) -> Task:
    settings, given = result.settings, result.settings.given or {}
    # It does not run, but it has a say in what is loaded: arrays under an attack on tables are a table.
    attack = METHODS.get((settings.attack or "").lower())
    task = request.task(result.threats, attack() if attack else None, "standard", given.get("target"))
    if task is None or task.subject.kind != result.subject.kind:
        raise InputError(f"The run is on {result.subject.kind}, and this model and data are of another kind.")
    return task


def _judged(folder: Folder, task: Task, result: Result) -> tuple[np.ndarray, list[Verdict], list[Verdict]]:
    """The distance of each example, the verdicts on the clean samples, and those on the examples."""
    distances, before, after, threat = list[float](), list[Verdict](), list[Verdict](), result.threats[-1]
    layout = folder.read_layout()
    numbers, stored_examples = layout.find_prefix(folder.list_completed()), folder.open_examples(layout)
    with task.borrowed(result.settings.seed + 1):
        for number in numbers:
            rows, examples = layout.get_rows(number), list(stored_examples.read(number))
            x = task.read(rows)
            distances += [0 if a.equal(b) else task.distance(threat, a, b) for a, b in zip(examples, x, strict=True)]
            before += task.judge(rows, x)
            after += task.judge(rows, examples)
    data_order = np.argsort(layout.collect_rows(numbers))
    return np.array(distances)[data_order], [before[row] for row in data_order], [after[row] for row in data_order]


def _measures(result: Result, before: list[Verdict], after: list[Verdict]) -> list[Finding]:
    """The figures such as mAP, worked out again from the fresh answers, clean and at the largest budget."""
    records = [
        record if status == "error" else record | {"clean": a.said, "attacked": [*record["attacked"][:-1], b.said]}
        for record, status, a, b in zip(result.rows.record, result.status, before, after, strict=True)
    ]
    findings = []
    for name, fresh in replace(result, rows=replace(result.rows, record=np.array(records, object))).measures.items():
        now, then = ([measure.clean, measure.attacked[-1]] for measure in (fresh, result.measures[name]))
        holds = np.allclose(now, then, rtol=1e-4, equal_nan=True)
        shown, claimed = (" to ".join(fresh.show(v) for v in values if not np.isnan(v)) for values in (now, then))
        findings.append(Finding(name, holds, f"{shown}, " + ("as reported" if holds else f"reported as {claimed}")))
    return findings
