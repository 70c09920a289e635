"""The check of a run's exported figures against its shards. Wording may differ between versions, and figures not."""

import csv
import html
import io
import json
import math
import re
from typing import Any

from feint.core.result import Result
from feint.evaluation.runs.audit.findings import Finding
from feint.evaluation.runs.examples import reading, require_regular_file
from feint.evaluation.runs.folder import Folder

_REQUIRED_KEYS = ("samples", "clean_accuracy", "robust_accuracy")
_OPTIONAL_KEYS = """
    threat norm eps cutoff certified_accuracy clean_interval robust_interval success_rate median_distance median_radius
    known_exactly confidence curve certified_curve measures counts rejected checks audit_bound is_reliable
""".split()  # noqa: SIM905
_REQUIRED_COLUMNS = {"index", "status", "clean"}
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def check_exports(run: Folder, result: Result) -> Finding:
    comparisons = {"summary.json": _compare_summary, "samples.csv": _compare_samples, "report.html": _compare_report}
    differences = []
    for name, compare in comparisons.items():
        if (path := run.path / name).exists():
            with reading(path):
                fields = compare(require_regular_file(path).read_bytes().decode(), result)
            differences += [f"{name} differs from the shards in {', '.join(fields)}"] if fields else []
    return Finding("Exports", not differences, "; ".join(differences) or "their figures are those of the shards")


def _compare_summary(text: str, result: Result) -> list[str]:
    stored, expected = json.loads(text), json.loads(json.dumps(result.to_dict()))
    keys = [*_REQUIRED_KEYS, *(key for key in _OPTIONAL_KEYS if key in stored)]
    differences = [key for key in keys if not _is_close(stored.get(key), expected[key])]
    return differences + _compare_verdict(stored.get("verdict", ""), result)


def _compare_samples(text: str, result: Result) -> list[str]:
    stored, expected = _parse_columns(text), _parse_columns(result.to_csv())
    names = _REQUIRED_COLUMNS | (stored.keys() & expected.keys())
    return [name for name in expected if name in names and stored.get(name) != expected[name]]


def _compare_report(text: str, result: Result) -> list[str]:
    verdict = re.search(r'<p class="verdict">([^<]*)</p>', text)
    words = html.unescape(re.sub(r"<[^<>]*>", " ", text)).split()
    visible = f" {' '.join(words)} "
    differences = [fact.name for fact in result.summary.figures if f" {fact.name} {fact.value} " not in visible]
    return differences + _compare_verdict(html.unescape(verdict[1]) if verdict else "", result)


def _compare_verdict(verdict: str, result: Result) -> list[str]:
    return [] if _NUMBER.findall(verdict) == _NUMBER.findall(result.summary.verdict) else ["verdict"]


def _parse_columns(text: str) -> dict[str, list[str]]:
    try:
        return {name: cells for name, *cells in zip(*csv.reader(io.StringIO(text)), strict=True)}
    except csv.Error as error:
        raise ValueError(error) from None


def _is_close(stored: Any, expected: Any) -> bool:
    """Whether each value in `stored` is that of `expected`, which may have keys that a later version added."""
    if isinstance(stored, dict) and isinstance(expected, dict):
        return all(key in expected and _is_close(value, expected[key]) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(expected, list):
        return len(stored) == len(expected) and all(map(_is_close, stored, expected, strict=True))
    if isinstance(stored, float) and isinstance(expected, float):
        return math.isclose(stored, expected, rel_tol=1e-9, abs_tol=1e-12)
    return stored == expected
