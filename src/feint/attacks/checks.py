"""Checks on hyperparameters whose names are not in the vocabulary that `Attack` validates."""

from numbers import Real

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.numbers import keep_number


def check_share(attack: Attack, name: str) -> None:
    value = getattr(attack, name)
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{attack.name}'s {name} must be above 0 and below 1, not {value!r}.")


def check_counts(attack: Attack, *names: str) -> None:
    """It leaves plain numbers, which go into JSON. One whose default is None may keep it."""
    for name in names:
        if getattr(attack, name) is not None or getattr(type(attack), name) is not None:
            keep_number(attack, name, 1, whole=True)


def check_weights(attack: Attack, *names: str) -> None:
    for name in names:
        keep_number(attack, name)
