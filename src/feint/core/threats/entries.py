"""Any threat as JSON values and back, and as the Python that makes it."""

from dataclasses import asdict, fields
from typing import Any

from feint.core.imaging import Camera
from feint.core.kinds import kind_threats
from feint.core.masks import Ball, Mask
from feint.core.norms import THREATS
from feint.core.threat import Composite, Threat, exact_budget
from feint.core.threats import BlindSpot, Flow, Patch, Physical, Rotation
from feint.core.union import Union

_CLASSES: tuple[type[Threat], ...] = (*THREATS.values(), BlindSpot, Flow, Patch, Physical, Rotation)
_KINDS: dict[str, Any] = {kind.norm: kind for kind in _CLASSES}


def as_entry(threat: Threat) -> dict[str, Any]:
    if isinstance(threat, Union):
        return {"norm": threat.norm, "members": [as_entry(member) for member in threat.members]}
    return {"norm": threat.norm} | {
        name: _plain(value) for name, value in arguments(threat).items() if name != "mask" or value
    }


def from_entry(entry: dict[str, Any]) -> Threat:
    if entry["norm"] == Union.norm:
        return Union(*map(from_entry, entry["members"]))
    values = {name: value for name, value in entry.items() if name != "norm"}
    values |= {name: from_entry(values[name]) for name in ("ball", "patch", "threat") if name in values}
    values |= {"camera": Camera(**values["camera"])} if "camera" in values else {}
    return (_KINDS | {kind.norm: kind for kind in kind_threats().values()})[entry["norm"]](**values)


def arguments(threat: Threat) -> dict[str, Any]:
    """What its constructor takes, with the keywords last."""
    given = sorted((field for field in fields(threat) if field.init), key=lambda field: bool(field.kw_only))
    return {field.name: getattr(threat, field.name) for field in given}


def constructor(threat: Threat) -> str:
    if isinstance(threat, Union):
        parts = [constructor(member) for member in threat.members]
    elif isinstance(threat, Composite):
        usual = {field.name: field.default for field in fields(threat) if field.kw_only}
        given = arguments(threat).items()
        parts = [_argument(name, value) for name, value in given if value not in (usual.get(name), Camera())]
    else:
        parts = [] if threat.eps is None else [exact_budget(threat.eps)]
        parts += [] if threat.levels is None else [f"levels={threat.levels}"]
        parts += ["mask=mask"] if has_mask(threat) else []
    return f"feint.{threat.norm}({', '.join(parts)})"


def has_mask(threat: Threat) -> bool:
    return isinstance(threat, Ball) and threat.mask is not None


def camera_changes(camera: Camera) -> list[str]:
    return [f"{f.name}={getattr(camera, f.name)!r}" for f in fields(camera) if getattr(camera, f.name) != f.default]


def _argument(name: str, value: Any) -> str:
    if isinstance(value, Camera):
        return f"feint.Camera({', '.join(camera_changes(value))})"
    return constructor(value) if isinstance(value, Threat) else f"{name}={value!r}"


def _plain(value: Any) -> Any:
    if isinstance(value, Threat):
        return as_entry(value)
    return asdict(value) if isinstance(value, Camera | Mask) else list(value) if isinstance(value, tuple) else value
