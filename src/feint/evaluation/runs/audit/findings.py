"""What a check of a stored run reports."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feint.core.result import Rows
from feint.core.text import counted, printable
from feint.evaluation.runs.folder import Folder


class Finding(NamedTuple):
    name: str
    holds: bool
    detail: str


@dataclass(frozen=True, repr=False)
class Audit:
    """What `check` found."""

    findings: list[Finding]
    clean_accuracy: float | None = None
    """As measured now, or None if the data is not the run's."""
    robust_accuracy: float | None = None

    @property
    def passed(self) -> bool:
        return all(finding.holds for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **vars(self), "findings": [f._asdict() for f in self.findings]}

    def __repr__(self) -> str:
        lines = [f"  {'ok' if f.holds else 'FAILED':6}  {f.name}: {f.detail}" for f in self.findings]
        return "\n".join(["The run holds up." if self.passed else "The run does not hold up.", *map(printable, lines)])


def recognise(folder: Folder, fingerprints: dict[str, str]) -> list[Finding]:
    same = {name: fingerprints[name] == folder.fingerprints[name] for name in ("model", "data")}
    return [
        Finding(name.title(), ok, f"its fingerprint is {'' if ok else 'not '}the run's") for name, ok in same.items()
    ]


def for_each(rows: Rows, name: str, wrong: np.ndarray, agreed: str, fault: str) -> Finding:
    """A finding that holds unless some rows are `wrong`."""
    if not wrong.any():
        return Finding(name, True, agreed)
    return Finding(name, False, f"{fault} {counted(int(wrong.sum()), 'sample')}, from row {rows.index[wrong][0]}")
