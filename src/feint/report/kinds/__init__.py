"""What the report shows of each kind of model.

A kind's module has `exhibits(result)`, whose value is `shown` in the template of the same name in `templates/kinds`.
"""

from importlib import import_module
from typing import Any

from feint.core.kinds import ARRAYS
from feint.core.result import Result
from feint.report.panels import triples


def exhibits(result: Result) -> list[Any]:
    kind = result.subject.kind
    return triples(result) if kind == ARRAYS else import_module(f"{__name__}.{kind}").exhibits(result)
