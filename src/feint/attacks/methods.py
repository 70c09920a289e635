"""The attacks by name, and which of them suit a job."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from feint.attacks import (
    fitted,
    gradient,
    labels,
    minimal,
    policies,
    scenes,
    scores,
    spatial,
    speech,
    tables,
    text,
    transfer,
)
from feint.core.attack import ACCESS, Access, Attack
from feint.core.errors import InputError
from feint.core.threat import Threat

METHODS: dict[str, type[Attack]] = {
    name.lower(): getattr(family, name)
    for family in (gradient, minimal, scores, labels, spatial, transfer, tables, text, speech, scenes, policies)
    for name in family.__all__
}
"""Each attack under its name on the command line."""
FITTED: dict[str, type[Attack]] = {name.lower(): getattr(fitted, name) for name in fitted.__all__}
"""Likewise, those that are fitted on some samples and applied to others."""
_SHORT_NAMES = {"patch": "adversarialpatch", "uap": "universal", "cw": "carliniwagner", "hsj": "hopskipjump"}


def by_name(name: str) -> type[Attack]:
    """The attack of this name, in any letter case and with any punctuation."""
    key = "".join(filter(str.isalnum, name.lower()))
    key = _SHORT_NAMES.get(key, key)
    if key == "substitute":
        raise InputError("A substitute is a model to make examples on. Give --surrogate substitute.")
    if key not in (known := METHODS | FITTED):
        raise InputError(f"There is no attack called {name!r}. Choose from {', '.join(known)}.")
    return known[key]


def configured(name: str, settings: Mapping[str, Any]) -> Attack:
    """The attack of this name, with these settings."""
    kind = by_name(name)
    known = [field.name for field in fields(kind)]
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"{kind.__name__} has no setting {unknown[0]!r}. It has: {', '.join(known) or 'none'}.")
    return kind(**settings)


def check_fit(attack: Attack, threat: Threat, access: Access) -> None:
    """Refuse an attack that lacks the threat's norm or needs more than the job has, naming those that fit."""
    if reason := _misfit(type(attack), threat, access):
        fitting = [method.__name__ for method in METHODS.values() if not _misfit(method, threat, access)]
        raise InputError(f"{attack.name} {reason}. Attacks that fit: {', '.join(fitting) or 'none'}.")


def _misfit(method: type[Attack], threat: Threat, access: Access) -> str | None:
    if threat.norm not in method.norms:
        return f"works in {', '.join(method.norms)}, and not in {threat.norm}"
    if ACCESS.index(method.access) > ACCESS.index(access):
        return f"needs {method.access}, and the model gives only {access}"
    if threat.eps is None and not method.minimal:
        return "needs a budget: give eps, such as 8/255"
    return None
