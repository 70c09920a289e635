"""The studies by name."""

from dataclasses import fields, replace
from typing import Any

from feint import attacks, studies
from feint.core.errors import InputError
from feint.core.norms import THREATS
from feint.studies.base import Study

_KINDS = (getattr(studies, name) for name in studies.__all__)
STUDIES: dict[str, type[Study]] = {
    kind.__name__.lower(): kind for kind in _KINDS if issubclass(kind, Study) and kind is not Study
}


def by_name(name: str) -> type[Study]:
    if name.lower() not in STUDIES:
        raise InputError(f"There is no study called {name!r}. Choose from {', '.join(STUDIES)}.")
    return STUDIES[name.lower()]


def configured(name: str, norm: str | None, eps: list[float], method: str | None, settings: dict[str, Any]) -> Study:
    """A study as the command line describes it. Settings that it lacks go to its attack."""
    study = by_name(name)()
    own = [field.name for field in fields(study) if field.name not in ("threat", "attack")]
    attack = getattr(study, "attack", None)
    if method is not None:
        if attack is None:
            raise InputError(f"The {study.name} study chooses its own attacks. Leave out --method.")
        attack = attacks.by_name(method)()
    known = [*own, *(field.name for field in (fields(attack) if attack else ()) if field.name not in own)]
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The {study.name} study has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    changes = {setting: value for setting, value in settings.items() if setting in own}
    if attack is not None:
        changes["attack"] = replace(attack, **{key: value for key, value in settings.items() if key not in own})
    if len(eps) > 1:
        if "budgets" not in own:
            raise InputError(f"The {study.name} study takes one budget.")
        changes["budgets"], eps = tuple(eps), []
    return replace(study, threat=(type(study.threat) if norm is None else THREATS[norm])(*eps), **changes)
