"""The kinds of model, and what each needs to read a result: no model, data or optional library."""

from importlib import import_module

from feint.core.kinds.base import Kind, KindThreat, Measure

ARRAYS = "arrays"
"""Classifiers of arrays that all have one shape, such as images."""
OTHERS = ("tables", "text", "speech", "scenes", "policies")
"""Each has a module of its name here, in `evaluation.tasks` and in `report.kinds`."""

__all__ = ["ARRAYS", "OTHERS", "Kind", "KindThreat", "Measure", "kind_named", "kind_threats"]


def kind_named(name: str) -> Kind:
    return Kind() if name == ARRAYS else {other: _kind(other) for other in OTHERS}[name]


def kind_threats() -> dict[str, type[KindThreat]]:
    """The threats of all kinds, by their names on the command line."""
    return {threat.norm.lower(): threat for name in OTHERS for threat in _kind(name).threats}


def _kind(name: str) -> Kind:
    return import_module(f"{__name__}.{name}").KIND
