"""What a study found, and the folder that holds it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any

from feint.core import atomic
from feint.core.claim import claimed
from feint.core.errors import InputError
from feint.core.text import printable
from feint.report.page import template
from feint.report.plots import Plot, as_svg
from feint.report.tables import Table

FORMAT = 1
"""The version of study.json."""
_RECORD = "study.json"


@dataclass(frozen=True, repr=False)
class Findings:
    verdict: str
    """The answer, in a sentence or two."""
    caption: str
    """What the cells of `table` are."""
    table: Table
    plots: Sequence[Plot]
    details: Mapping[str, Table] = field(default_factory=dict)
    """Longer tables, such as one with a row for each sample."""
    title: str = ""
    samples: int = 0
    clean_accuracy: float = 0.0
    warnings: Sequence[str] = ()
    """What may void the figures."""
    notes: Sequence[str] = ()
    failed: bool = False
    """Whether a model gave NaN or raised an exception on some samples."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values, with None for what is not finite."""
        plain = ("samples", "clean_accuracy", "verdict", "caption", "warnings", "notes", "failed", "settings")
        return {
            "format": FORMAT,
            **{name: getattr(self, name) for name in plain},
            "table": self.table.to_list(),
            "details": {name: table.to_list() for name, table in self.details.items()},
        }

    def svg(self) -> str:
        return as_svg(self.plots)

    def html(self) -> str:
        return template("study.html").render(findings=self)

    def write(self, folder: Path) -> None:
        """Into a folder that is `claimed_for` these settings."""
        # The record comes first: with it, the same study may finish a folder that was cut short.
        files = {
            _RECORD: json.dumps(self.to_dict(), indent=1, allow_nan=False),
            **{f"{name}.csv": table.to_csv() for name, table in {"table": self.table, **self.details}.items()},
            "plot.svg": self.svg(),
            "report.html": self.html(),
        }
        for name, text in files.items():
            atomic.write_text(folder / name, text)

    def __repr__(self) -> str:
        above = [*(f"Warning: {text}" for text in self.warnings), self.verdict]
        below = [self.caption, *(f"Note: {text}" for text in self.notes)]
        lines = [*map(printable, above), "", str(self.table), "", *map(printable, below)]
        return printable(self.title) + "\n" + indent("\n".join(lines), "  ")

    def _repr_svg_(self) -> str:
        return self.svg()


def claimed_for(folder: Path, settings: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Hold a folder that is new, empty, or has the findings of a study with these very settings."""

    def check(folder: Path) -> None:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if json.loads((folder / _RECORD).read_bytes())["settings"] == settings:
                return
        raise InputError(f"{folder} holds another study. Choose another --out, or remove it.")

    return claimed(folder, _RECORD, check)
