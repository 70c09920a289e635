"""The settings of a tournament."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from feint.core.errors import InputError

_SECONDS = {"nips2017": 500.0, "nips2018": 9000.0}
"""For 100 images. The rules of 2018 gave an attack 900 s for 10."""
_QUERIES, _LARGEST_EPS = 1000, 16


@dataclass(frozen=True)
class Rules:
    name: str
    eps: int
    """In grey levels."""
    queries: int | None
    """For each image, where attacks may query."""
    time_limit: float
    """The seconds for 100 images."""

    @classmethod
    def of(cls, name: str, eps: Any, queries: Any, time_limit: Any) -> Self:
        if name not in _SECONDS:
            raise InputError(f"The rules are {' or '.join(_SECONDS)}, not {name!r}.")
        if name == "nips2017" and queries is not None:
            raise InputError("Attacks make no queries under nips2017. Leave them out, or choose the rules nips2018.")
        if name == "nips2017" and eps is None:
            raise InputError("The rules nips2017 need a budget. Give eps, such as 16/255.")
        if queries is not None and not (isinstance(queries, Integral) and int(queries) > 0):
            raise InputError(f"The queries must be a whole number from 1 up, not {queries!r}.")
        if time_limit is not None and not (isinstance(time_limit, Real) and 0 < float(time_limit) < math.inf):
            raise InputError(f"The time limit must be a number of seconds above 0, not {time_limit!r}.")
        return cls(
            name,
            _LARGEST_EPS if eps is None else _levels(eps),
            int(queries or _QUERIES) if name == "nips2018" else None,
            float(time_limit or _SECONDS[name]),
        )

    def seconds(self, images: int) -> float:
        """Fewer than 100 images get the whole limit, since an entry takes as long to start."""
        return self.time_limit * max(images / 100, 1)


def _levels(eps: Any) -> int:
    if not isinstance(eps, Real) or not 0 <= float(eps) <= 1:
        hint = f"{eps:g}/255" if isinstance(eps, Real) and 1 < float(eps) <= 255 else "16/255"
        raise InputError(f"The budget is in Linf, on the scale from 0 to 1, such as {hint}, not {eps!r:.60}.")
    levels = float(eps) * 255
    if abs(levels - round(levels)) > 0.02:  # 0.0627 stands for 16/255
        low = math.floor(levels)
        raise InputError(f"Entries take a budget in whole grey levels. Give {low}/255 or {low + 1}/255, not {eps:g}.")
    return round(levels)
