"""Checking the arguments of a defense."""

import math
from numbers import Integral, Real
from typing import Any

from feint.core.errors import InputError
from feint.defenses.base import Defense


def whole(owner: Defense, name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise InputError(f"{owner.name}'s {name} must be a whole number from {least} {limit}, not {value!r}.")
    return int(value)


def positive(owner: Defense, name: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(f"{owner.name}'s {name} must be a number above 0{limit}, not {value!r}.")
    return float(value)
