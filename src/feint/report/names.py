"""One result or several, by name."""

from collections.abc import Mapping

from feint.core.result import Result
from feint.core.text import printable

Results = Result | Mapping[str, Result]


def named(results: Results) -> list[tuple[str, Result]]:
    pairs = [(results.subject.name, results)] if isinstance(results, Result) else results.items()
    return [(printable(name), result) for name, result in pairs]
