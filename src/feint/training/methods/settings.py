"""Settings that are not numbers."""

from typing import Any

from feint.core.errors import InputError
from feint.training.method import Method


def check_flags(method: Method, *names: str) -> None:
    for name in names:
        if (value := getattr(method, name)) not in (False, True):
            raise InputError(f"{type(method).__name__}'s {name} must be true or false, not {value!r}.")


def listed(setting: Any) -> list[Any]:
    """A setting that holds nothing, one thing, a list, or names with commas between them."""
    if isinstance(setting, str):
        return [name.strip() for name in setting.split(",")]
    return list(setting) if isinstance(setting, list | tuple) else [setting] * (setting is not None)
