"""The threat on a table: a norm ball with limits for each column."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np

from feint.core.errors import InputError
from feint.core.kinds.base import KindThreat
from feint.core.threat import exact_budget, format_budget

METRICS = {"Linf": math.inf, "L2": 2.0, "L1": 1.0}
OTHER_COLUMNS = "*"
SPREADS = ("std", "range")


@dataclass(frozen=True)
class Features(KindThreat):
    """A row may move by `eps` in `metric`, with each column's change divided by its `scale`.

    Columns go by name or position, and `"*"` stands for all that are not named. A change of category counts as 1.

    Args:
        eps: The budget, or none for the smallest distance. One for each column, such as `{"age": 2, "pay": 500}`, is
            short for a budget of 1 with that `scale`, and the other columns frozen.
        metric: `Linf`, `L2` or `L1`.
        scale: `std` or `range` to take it from the data, or a number for each column. The default is 1.
        bounds: The least and the greatest value of each column, with None for no limit.
        frozen: The columns that may not change.
        integer: Those that hold whole numbers.
        categorical: Those that keep to the values which they have in the data. A list of columns is a one-hot group.
    """

    eps: Any = None
    metric: str = "Linf"
    scale: Any = field(default=(), kw_only=True)
    bounds: Any = field(default=(), kw_only=True)
    frozen: Any = field(default=(), kw_only=True)
    integer: Any = field(default=(), kw_only=True)
    categorical: Any = field(default=(), kw_only=True)

    norm = "Features"
    axis = "Change to the features"
    form = (
        "features:BUDGET, and after commas any of metric=l2, scale=std, scale=COLUMN:UNIT, budget=COLUMN:SIZE, "
        "bounds=COLUMN:LOW:HIGH, frozen=COLUMN, integer=COLUMN and categorical=COLUMN"
    )

    def __post_init__(self) -> None:
        eps, scale = self.eps, self.scale
        if hasattr(eps, "items") or isinstance(eps, list | tuple) or getattr(eps, "ndim", None):
            if not isinstance(scale, tuple) or scale:
                raise InputError("A budget for each column is a scale already. Leave out scale, or give one budget.")
            eps, scale = 1, {OTHER_COLUMNS: 0} | _by_column(eps, "The budget")
        if isinstance(scale, str):
            scale = {OTHER_COLUMNS: scale}
        metric = str(getattr(self.metric, "norm", self.metric)).capitalize()
        if metric not in METRICS or self.levels is not None:
            raise InputError(
                f"Features takes a metric from {', '.join(METRICS)}, and no levels. Use integer for a grid."
            )
        groups = (_names(group) for group in _listed(self.categorical))
        tidy = {
            "eps": eps,
            "metric": metric,
            "scale": tuple(sorted((name, _unit(name, v)) for name, v in _by_column(scale, "scale").items())),
            "bounds": tuple(sorted((name, _ends(name, v)) for name, v in _by_column(self.bounds, "bounds").items())),
            "frozen": _names(self.frozen),
            "integer": _names(self.integer),
            "categorical": tuple(sorted({group for group in groups if group})),
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def __str__(self) -> str:
        budget = "" if self.eps is None else f" {format_budget(self.eps)}"
        return f"{self.metric}{budget} on {'scaled' if self.scale else 'the'} features"

    @classmethod
    def parse(cls, text: str) -> list[Self]:
        budgets: list[Any] = []
        metric, own = "Linf", {}
        keyed: dict[str, dict[str, Any]] = {"scale": {}, "bounds": {}}
        named: dict[str, list[Any]] = {"frozen": [], "integer": [], "categorical": []}
        for part in filter(None, text.split(",")):
            key, equals, value = part.partition("=")
            column, *numbers = value.split(":")
            if not equals:
                budgets.append(_number(part))
            elif key == "metric":
                metric = value
            elif key in named:
                columns = [unquote(name) for name in value.split("+")]
                named[key] += [columns] if key == "categorical" else columns
            elif key == "scale" and len(numbers) < 2:
                column, unit = (column, *numbers) if numbers else (OTHER_COLUMNS, column)
                keyed[key][unquote(column)] = unit if unit in SPREADS else _number(unit)
            elif key == "bounds" and len(numbers) == 2:
                keyed[key][unquote(column)] = [_number(end) if end else None for end in numbers]
            elif key == "budget" and len(numbers) == 1:
                own[unquote(column)] = _number(numbers[0])
            else:
                raise ValueError(part)
        if own and budgets:
            raise InputError("Give one budget for the row with scale=COLUMN:UNIT, or budget=COLUMN:SIZE, and not both.")
        limits: dict[str, Any] = {key: value for key, value in (keyed | named).items() if value}
        return [cls(eps, metric, **limits) for eps in budgets or [own or None]]

    @classmethod
    def spell(cls, threats: Sequence[Self]) -> str:
        def name(column: str) -> str:
            return quote(column, safe=" *()/")

        first = threats[0]
        parts = [exact_budget(threat.eps) for threat in threats if threat.eps is not None]
        parts += [f"metric={first.metric.lower()}"] * (first.metric != "Linf")
        parts += [f"scale={name(column)}:{unit}".replace("=*:", "=") for column, unit in first.scale]
        parts += [
            f"bounds={name(c)}:{':'.join('' if e is None else repr(e) for e in ends)}" for c, ends in first.bounds
        ]
        parts += [f"{key}={'+'.join(map(name, on))}" for key in ("frozen", "integer") if (on := getattr(first, key))]
        parts += [f"categorical={'+'.join(map(name, group))}" for group in first.categorical]
        return ",".join(parts)


def _number(text: str) -> float:
    return float(Fraction(text) if "/" in text else text)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def _names(given: Any) -> tuple[str, ...]:
    names = [name.item() if hasattr(name, "item") else name for name in _listed(given)]
    if any(isinstance(name, bool) or not isinstance(name, str | Integral) for name in names):
        raise InputError(f"Columns go by name or position, such as ['age', 3], not {given!r:.60}.")
    return tuple(sorted(set(map(str, names))))


def _by_column(given: Any, what: str) -> dict[str, Any]:
    """From a mapping, its items, or one value for each column in order."""
    if isinstance(given, Mapping) or hasattr(given, "items"):
        return {str(name): value for name, value in given.items()}
    if given is not None and not np.iterable(given):
        raise InputError(f"{what} takes a value for each column, such as {{'age': 2}}, not {given!r:.60}.")
    values = _listed(given.tolist() if given is not None and hasattr(given, "tolist") else given)
    if all(isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in values):
        return dict(values)
    if what == "bounds" and not any(map(np.iterable, values)):
        return {OTHER_COLUMNS: values}
    return {str(position): value for position, value in enumerate(values)}


def _unit(column: str, unit: Any) -> float | str:
    if isinstance(unit, str) and unit in SPREADS:
        return unit
    if not isinstance(unit, Real) or not 0 <= float(unit) < math.inf:
        raise InputError(f"The scale or budget of {column!r} is a number from 0 up, std or range, not {unit!r:.60}.")
    return float(unit)


def _ends(column: str, given: Any) -> tuple[float | None, ...]:
    ends = _listed(given)
    if len(ends) == 2 and all(end is None or isinstance(end, Real) for end in ends):
        low, high = (sign * math.inf if end is None else float(end) for sign, end in zip((-1, 1), ends, strict=True))
        if low <= high and low < math.inf and high > -math.inf:
            return tuple(end if math.isfinite(end) else None for end in (low, high))
    raise InputError(f"The bounds of {column!r} are a low and a high value, such as (0, None), not {given!r:.60}.")
