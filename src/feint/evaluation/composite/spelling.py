"""Threats as the command line spells them: `rotation:30,3`, `patch:5x5`, `linf:8/255`."""

import re
from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from feint.core.errors import InputError, brief
from feint.core.imaging import Camera
from feint.core.kinds import kind_threats
from feint.core.norms import THREATS
from feint.core.threat import Composite, Threat, exact_budget
from feint.core.threats import BlindSpot, Flow, Patch, Physical, Rotation
from feint.core.threats.entries import camera_changes, has_mask
from feint.core.union import Union
from feint.io.paths import at_home

FORMS = {
    "rotation": "rotation:DEGREES,PIXELS",
    "flow": "flow:PIXELS",
    "patch": (
        "patch:HEIGHTxWIDTH or patch:MASK.png. After either, @ROW,COLUMN fixes its place, and ,degrees=20,zoom=0.2 "
        "lets it turn and scale"
    ),
    "blindspot": "blindspot:SCALE,SHIFT, with --eps",
    "physical": "physical, or with the camera's settings as in physical:degrees=20,noise=0.05",
    **{norm: f"{norm}:BUDGET" for norm in THREATS},
}
_POSE = ("degrees", "zoom")
_MOST_MASK_PIXELS = 1 << 22


def parse(specs: Sequence[str], balls: Sequence[Threat] = ()) -> Threat | Sequence[Threat]:
    """The union of `specs` and `balls`. Blind spots take the place of the balls, and `physical` wraps it all.

    The threat of another kind of model stands alone, and gives one for each of its budgets.
    """
    members, spots, cameras, kinds = list(balls), [], [], kind_threats()
    forms = FORMS | {name: kind.form for name, kind in kinds.items()}
    for spec in specs:
        name, _, text = spec.partition(":")
        name = "".join(filter(str.isalnum, name.lower()))
        if name not in forms:
            raise InputError(f"There is no threat called {spec!r}. Choose from {', '.join(forms)}.")
        if name in kinds and len(specs) + len(balls) > 1:
            raise InputError(f"--threat {name} stands alone, with its own budget. Write {forms[name]}.")
        try:
            if name in kinds:
                return kinds[name].parse(text)
            if name == "physical":
                cameras.append(_camera(text))
            elif name == "blindspot":
                spots.append(_numbers(text, 0, 2))
            else:
                members.append(_member(name, text))
        except InputError:
            raise
        except ValueError, ZeroDivisionError:
            raise InputError(f"--threat {spec} cannot be read. Write {forms[name]}.") from None
    if spots:
        if not (balls := [member for member in members if not isinstance(member, Composite)]):
            raise InputError("A blind spot needs a norm ball to attack within. Add --eps, such as 0.3.")
        members = [m for m in members if m not in balls] + [BlindSpot(ball, *s) for ball in balls for s in spots]
    if not members or len(cameras) > 1:
        raise InputError("Give --threat physical once, beside what the attacker may change, such as --eps 0.2.")
    threat = members[0] if len(members) == 1 else Union(*members)
    return Physical(threat, cameras[0]) if cameras else threat


def spell(threat: Threat) -> list[str] | None:
    """The specs that `parse` turns into `threat`, if there are any: none for plain balls, which have flags."""
    if threat.digital is threat and not any(isinstance(m, Composite) or has_mask(m) for m in threat.members):
        return []
    specs = [spec for member in threat.members for spec in _specs(member)]
    spots = [member for member in threat.members if isinstance(member, BlindSpot)]
    plain = [member for member in threat.members if not isinstance(member, Composite)]
    specs = list(dict.fromkeys(specs))
    if "" in specs or (spots and (plain or len({spot.ball for spot in spots}) > 1)):
        return None
    if spots and list(threat.members[-len(spots) :]) != spots:  # the order of the search decides the examples
        return None
    return specs + (
        [f"physical:{','.join(camera_changes(threat.camera))}".rstrip(":")] if isinstance(threat, Physical) else []
    )


def _specs(member: Threat) -> list[str]:
    """An empty one for what has no spelling."""
    if isinstance(member, BlindSpot):
        return [*_specs(member.ball), f"blindspot:{_text(member.scale, member.shift)}"]
    if isinstance(member, Rotation):
        return [f"rotation:{_text(member.degrees, member.shift)}"]
    if isinstance(member, Flow):
        return [f"flow:{_text(member.shift)}"]
    if isinstance(member, Patch) and member.shape == member.sides:
        pose = "".join(f",{name}={_text(getattr(member, name))}" for name in _POSE if getattr(member, name))
        return ["patch:{}x{}".format(*member.sides) + ("" if member.at is None else f"@{_text(*member.at)}") + pose]
    return [
        ""
        if isinstance(member, Composite) or has_mask(member)
        else f"{member.norm.lower()}:{exact_budget(member.radius)}"
    ]


def _text(*values: float) -> str:
    return ",".join(repr(value).removesuffix(".0") for value in values)


def _member(name: str, text: str) -> Threat:
    if name == "rotation":
        # A user who names only an angle asks for no shift.
        return Rotation(*[*_numbers(text, 1, 2), 0][:2]) if text else Rotation()
    if name == "flow":
        return Flow(*_numbers(text, 0, 1))
    return _patch(text) if name == "patch" else THREATS[name](*_numbers(text, 1, 1))


def _patch(text: str) -> Patch:
    text, *settings = re.split(f",({'|'.join(_POSE)})=", text)
    pose = {name: _numbers(value, 1, 1)[0] for name, value in zip(settings[::2], settings[1::2], strict=True)}
    shape, sign, place = (text, "", "") if text.lower().endswith(".png") or "@" not in text else text.rpartition("@")
    top, left = map(int, place.split(",")) if sign else (0, 0)
    at = (top, left) if sign else None
    cells = _mask(shape) if shape.lower().endswith(".png") else [int(side) for side in shape.lower().split("x")]
    side = isinstance(cells, list) and len(cells) == 1
    return Patch(cells[0] if side else cells, at, degrees=pose.get("degrees", 0), zoom=pose.get("zoom", 0))


def _numbers(text: str, least: int, most: int) -> list[float]:
    parts = [part.partition("/") for part in text.split(",")] if text else []
    if not least <= len(parts) <= most:
        raise ValueError(text)
    return [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]


def _camera(text: str) -> Camera:
    settings = dict(part.split("=") for part in text.split(",")) if text else {}
    known = [field.name for field in fields(Camera)]
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"The camera has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    return Camera(**{name: _numbers(value, 1, 1)[0] for name, value in settings.items()})


def _mask(path: str) -> np.ndarray:
    """The opaque pixels of a picture or, where all are, those over half as bright as the brightest."""
    from PIL import Image

    try:
        with Image.open(at_home(path), formats=["PNG"]) as image:
            if image.width * image.height > _MOST_MASK_PIXELS:
                raise InputError(f"The mask in {path} is too large. Give it the size that it has on the inputs.")
            grey, opacity = np.asarray(image.convert("RGBA").convert("LA")).transpose(2, 0, 1)
            grey = np.asarray(image) if image.mode.startswith("I") else grey  # converting would clip 16 bits
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"The mask in {path} cannot be read ({brief(error)}).") from None
    cells = grey > grey.max() / 2 if opacity.min() > 127 else opacity > 127
    if not cells.any():
        raise InputError(f"The mask in {path} is all black or all clear. Paint the patch's pixels white.")
    return cells
