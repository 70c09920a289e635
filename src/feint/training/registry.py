"""The methods by name."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from feint.core.errors import InputError
from feint.training import certified, methods
from feint.training.adversarial import FGSM, MPGD, PGD, Fast, Plain
from feint.training.method import Combined, Method
from feint.training.trades import TRADES

_FURTHER = (getattr(package, name) for package in (methods, certified) for name in package.__all__)
_EXPORTED = (Plain, FGSM, Fast, PGD, MPGD, TRADES, *_FURTHER)
METHODS: dict[str, type[Method]] = {
    kind.__name__.lower(): kind for kind in _EXPORTED if isinstance(kind, type) and issubclass(kind, Method)
}
"""Each method under its name on the command line."""


def by_name(names: str | Sequence[str], settings: Mapping[str, Any] | None = None) -> Method:
    """The method of a name such as `pgd+awp`, in any letter case and with any punctuation.

    A setting such as `steps` goes to each method that has it, and `pgd.steps` to that one alone.
    """
    kinds = list(dict.fromkeys(map(_kind, (names if isinstance(names, str) else "+".join(names)).split("+"))))
    kinds = _partner(kinds) + kinds
    known = {kind: [f.name for f in fields(kind) if f.init and f.name != "threat"] for kind in kinds}
    chosen: dict[type[Method], dict[str, Any]] = {kind: {} for kind in kinds}
    for key, value in sorted((settings or {}).items(), key=lambda item: "." in item[0]):
        owner, _, name = key.rpartition(".")
        takers = [kind for kind in kinds if name in known[kind] and (not owner or _kind(owner) is kind)]
        if not takers:
            have = "; ".join(f"{kind.__name__.lower()} has {', '.join(known[kind]) or 'none'}" for kind in kinds)
            raise InputError(f"There is no setting {key!r}: {have}.")
        for kind in takers:
            chosen[kind][name] = value
    members = tuple(kind(**chosen[kind]) for kind in kinds)
    return members[0] if len(members) == 1 else Combined(members)


def partnered(method: Method) -> Method:
    """`method`, with a partner if none of its members stands alone."""
    return next((kind() + method for kind in _partner(list(map(type, method.members)))), method)


def _partner(kinds: list[type[Method]]) -> list[type[Method]]:
    return [_kind(kinds[0].partner or "")] if all(kind.partner for kind in kinds) else []


def _kind(name: str) -> type[Method]:
    key = "".join(filter(str.isalnum, name.lower()))
    if key not in METHODS:
        raise InputError(f"There is no training method called {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[key]


def usage(kind: type[Method]) -> str:
    """A method's settings, with their defaults."""
    return ", ".join(f"{name}={value}" for name, value in kind().settings().items() if name != "threat")
