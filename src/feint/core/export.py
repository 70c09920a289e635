"""A result for other programs: JSON values, and CSV."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from feint.core.kinds import KindThreat
from feint.core.radii import other_radii
from feint.core.text import cell
from feint.core.threat import Composite, Threat, format_budget
from feint.core.threats.entries import as_entry

if TYPE_CHECKING:
    from feint.core.result import Result


def as_dict(result: Result) -> dict[str, Any]:
    summary, least, curve = result.summary, result.least_effort, result.curve
    radii = result.threats[-1].eps is None and result.settings.proof is not None
    return {
        "samples": result.samples,
        "cutoff": None if result.cutoff is None else asdict(result.cutoff),
        "threat": str(result.threats[-1]),
        "norm": result.threats[-1].norm,
        "eps": result.threats[-1].eps,
        "members": [_member(member) for member in result.threats[-1].members],
        "clean_accuracy": result.clean_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "certified_accuracy": result.certified_accuracy,
        "clean_interval": list(result.clean_interval),
        "robust_interval": list(result.robust_interval),
        "success_rate": result.success_rate,
        "median_distance": _finite(result.median_distance),
        "median_radius": _finite(result.median_radius) if radii else None,
        "known_exactly": int(result.rows.exact.sum()) if radii else None,
        "confidence": result.confidence,
        "curve": [point._asdict() for point in curve],
        "kind": result.subject.kind,
        "measures": {
            name: {
                "clean": _finite(measure.clean),
                "attacked": list(map(_finite, measure.attacked)),
                "intervals": measure.intervals and [list(map(_finite, ends)) for ends in measure.intervals],
            }
            for name, measure in result.measures.items()
        },
        "counts": result.counts,
        "rejected": result.rejected,
        "verdict": summary.verdict,
        "is_reliable": result.is_reliable,
        "exception": result.exception,
        "warnings": summary.warnings,
        "doubts": summary.doubts,
        "checks": [asdict(check) for check in result.checks],
        "audit_bound": None if (bound := result.audit_bound) is None else asdict(bound),
        "notes": summary.notes,
        "labelled": result.subject.labelled,
        "output": result.subject.output,
        "preprocessing": result.subject.preprocessing,
        "broken_by": result.broken_by,
        "certified_by": result.certified_by,
        "certified_curve": [{"eps": point.eps, "accuracy": result.certified_at(point.eps)} for point in curve],
        "least_effort": None if least is None else asdict(least),
        "cost": {**asdict(result.cost), "seconds": result.seconds},
        "settings": asdict(result.settings),
        "command": result.command,
    }


def as_csv(result: Result) -> str:
    rows, subject = result.rows, result.subject
    columns = {
        "index": rows.index.tolist(),
        "name": subject.sample_names,
        "label": rows.label.tolist(),
        "class": [subject.class_name(label) for label in rows.label] if subject.class_names else None,
        "target": None if result.settings.target is None else rows.target.tolist(),
        "prediction": rows.prediction.tolist(),
        "adversarial_prediction": rows.adversarial_prediction.tolist(),
        "status": rows.status.tolist(),
        "clean": rows.clean.tolist(),
        **{_heading(threat): column.tolist() for threat, column in zip(result.threats, rows.robust.T, strict=True)},
        **{name: getattr(rows, name).tolist() for name in ("distance", "margin", "method", "forward", "backward")},
        "change": rows.change.tolist() if any(rows.change) else None,
        "attacked": rows.attacked.tolist() if (rows.attacked != rows.distance).any() else None,
        "proved": rows.proved.tolist() if rows.proved.max() >= 0 else None,
        **{f"proved_{name.lower()}": radii.tolist() for name, radii in other_radii(result).items()},
    }
    if not result.kind.classifies:
        columns |= dict.fromkeys(("label", "class", "target", "prediction", "adversarial_prediction"))
    columns |= result.kind.columns(result)
    present = {name: column for name, column in columns.items() if column is not None}
    return csv_text([list(present), *zip(*present.values(), strict=True)])


def csv_text(rows: Iterable[Sequence[str | float]]) -> str:
    """A table whose text stays text in a spreadsheet, with empty cells for what is not finite."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _member(threat: Threat) -> dict[str, Any]:
    return as_entry(threat) if isinstance(threat, Composite) else {"norm": threat.norm, "eps": threat.eps}


def _heading(threat: Threat) -> str:
    if threat.eps is None or (isinstance(threat, Composite) and not isinstance(threat, KindThreat)):
        return "robust"
    return f"robust_{format_budget(threat.eps)}"


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return cell(value)
    return value if math.isfinite(value) else ""
