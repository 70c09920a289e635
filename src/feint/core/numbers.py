"""Checking a setting that must be a number."""

import math
from numbers import Integral, Real

from feint.core.errors import InputError


def check_number(owner: object, name: str, least: float = 0, most: float = math.inf, *, whole: bool = False) -> None:
    """Refuse an attribute that is not a number from `least` to `most`."""
    value = getattr(owner, name)
    number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (number and math.isfinite(value) and least <= value <= most):
        wanted = f"a {'whole ' * whole}number from {least:g} {'up' if most == math.inf else f'to {most:g}'}"
        raise InputError(f"{type(owner).__name__}'s {name} must be {wanted}, not {value!r:.60}.")


def keep_number(owner: object, name: str, least: float = 0, most: float = math.inf, *, whole: bool = False) -> None:
    """As `check_number` for a frozen field, which it leaves as a plain number that is fit for JSON."""
    if getattr(value := getattr(owner, name), "shape", None) in ((), (1,)):
        object.__setattr__(owner, name, value.item())
    check_number(owner, name, least, most, whole=whole)
    object.__setattr__(owner, name, (int if whole else float)(getattr(owner, name)))
