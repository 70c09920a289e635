"""From an order to a detector's or a segmenter's task, with every refusal before the search."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint.attacks import APGD, BIM, DAG, FGSM, PGD, RFGSM, SLIDE, Houdini
from feint.attacks.scenes.goals import NORMS
from feint.core import budgets
from feint.core.errors import InputError
from feint.core.masks import Ball
from feint.core.segments import VOID
from feint.core.settings import Subject
from feint.core.text import counted
from feint.core.threat import Bounds
from feint.evaluation.tasks.base import Order
from feint.evaluation.tasks.scenes.task import Detecting, SceneTask, Segmenting
from feint.io.png import LEVELS, lies_on_grid
from feint.io.scenes.album import Album
from feint.io.scenes.coco import Coco
from feint.io.scenes.memory import Memory
from feint.io.scenes.viewer import Viewer, load_viewer
from feint.io.source import Source
from feint.io.values import as_inputs, check_values

_ATTACKS = (DAG, Houdini, PGD, APGD, BIM, FGSM, RFGSM, SLIDE)
_SHARD_PIXELS, _MOST_ROWS = 1 << 20, 256
_TRIED = 3


def open_scenes(order: Order, source: Any) -> SceneTask:
    _check_order(order)
    album = (Coco if isinstance(source, Path) else Memory)(source, order.limit, order.seed)
    viewer = load_viewer(order.model, order.weights, order.bounds, order.mean, order.std, order.device)
    if order.output_key is not None:
        viewer.model.output_key = order.output_key
    bounds = viewer.model.bounds
    _introduce(viewer, album)
    names = album.bind(viewer.names, None if viewer.detects else viewer.classes)
    shapes, eight_bit = _survey(order, album, viewer)
    levels, note = _grid(order, eight_bit, bounds)
    notes = [*viewer.notes, *album.notes, *["Images were read in grey, as the model takes them."] * album.grey, note]
    stacked = album.stacked and len(set(shapes)) == 1
    return (Detecting if viewer.detects else Segmenting)(
        subject=Subject(
            order.name,
            viewer.classes or len(names or ()),
            True,
            names and list(names),
            album.names,
            kind="scenes",
            details={"detects": viewer.detects, "layout": album.layout, "stacked": stacked},
        ),
        index=album.index,
        shard_size=int(np.clip(_SHARD_PIXELS // max(shape[1:].numel() for shape in shapes), 1, _MOST_ROWS)),
        device=viewer.model.device,
        bounds=bounds,
        notes=list(filter(None, notes)),
        cost=viewer.model.cost,
        viewer=viewer,
        album=album,
        shapes=shapes,
        levels=levels,
        attack=order.attack,
        effort=order.effort,
    )


def _check_order(order: Order) -> None:
    threat, attack = order.threats[-1], order.attack
    if not isinstance(threat, Ball) or threat.eps is None:
        raise InputError(f"Detectors and segmenters take a budget in one norm, such as Linf 8/255, and not {threat}.")
    if given := [name for name in ("target", "label", "text") if getattr(order, name) is not None]:
        raise InputError(f"There is no {given[0]} to give for a detector or a segmenter. Leave it out.")
    if attack is None:
        return
    fitting = [kind for kind in _ATTACKS if {threat.norm, f"{threat.norm} on scenes"} & set(kind.norms)]
    if (not isinstance(attack, tuple(fitting)) and attack.norms != NORMS) or not fitting:
        raise InputError(
            f"{attack.name} does not attack detectors and segmenters in {threat.norm}. "
            f"Attacks that do: {', '.join(kind.__name__ for kind in fitting) or 'none, so use evaluate'}."
        )
    if getattr(attack, "loss", "ce") != "ce" or getattr(attack, "rivals", None):
        raise InputError(
            f"On a detector or a segmenter, {attack.name} takes the loss ce and no rivals. For a margin, use DAG."
        )


def _introduce(viewer: Viewer, album: Album) -> None:
    """Have the model answer once. One bad image must not pass for a bad model."""
    errors = []
    for grey in (False, True) if album.decoded else (False,):
        album.grey = grey
        for row in range(min(len(album.index), _TRIED)):
            x = _checked(album, row, viewer.model.bounds)[None].to(viewer.model.device)
            try:
                with viewer.model.borrowed(), torch.no_grad():
                    return viewer.learn(x)
            except InputError as error:
                errors.append(error)
    raise errors[0]


def _checked(album: Album, row: int, bounds: Bounds) -> torch.Tensor:
    stored = album.image(row)
    check_values(Source(1, lambda _: stored[None], names=[album.describe(row)]), np.zeros(1, int), bounds)
    return as_inputs(stored, bounds)


def _survey(order: Order, album: Album, viewer: Viewer) -> tuple[list[torch.Size], bool]:
    """Read every image and its truth once: their shapes, and whether all are 8-bit."""
    bounds, threat = viewer.model.bounds, order.threats[-1]
    shapes, eight_bit, annotated = [], True, False
    for row in range(len(album.index)):
        x = _checked(album, row, bounds)
        shapes.append(x.shape)
        eight_bit = eight_bit and lies_on_grid(x, LEVELS, bounds)
        if threat.levels is not None and not lies_on_grid(x, threat.levels, bounds):
            raise InputError(
                f"{album.describe(row)} is off the threat's grid of {threat.levels} levels. Leave that out."
            )
        if viewer.detects:
            annotated |= not album.objects(row).crowd.all()
        elif (album.mask(row, x.shape[1:]) != VOID).any():
            annotated = True
    if not annotated:
        raise InputError(
            f"Nothing that the model knows is annotated in the {counted(len(shapes), 'image')} taken from "
            f"{album.origin}, so there is no score. Take more images, or other data."
        )
    for shape in set(shapes):
        budgets.check(order.threats, shape, bounds)
    return shapes, eight_bit


def _grid(order: Order, eight_bit: bool, bounds: Bounds) -> tuple[int | None, str]:
    """The levels that examples keep to, and what to tell the user of that."""
    if (levels := order.threats[-1].levels) is not None:
        return levels, ""
    if not eight_bit:
        return None, "The images are not 8-bit, so the examples are not written as PNG files."
    step = torch.full((1, 1), (bounds[1] - bounds[0]) / (LEVELS - 1), dtype=torch.float64)
    least = float(order.threats[-1].size(step))
    if any(0 < threat.radius < least * (1 - 1e-9) for threat in order.threats):
        return None, "A budget is under one grey level, so the examples are not 8-bit, nor written as PNG files."
    return LEVELS, "The examples keep to 8-bit values, as files do. An attacker who is free of that may do better."
