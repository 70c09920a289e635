"""The budgets of a job, and the mistakes that people make with them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from feint.core.errors import InputError
from feint.core.kinds import KindThreat
from feint.core.norms import L0, Linf
from feint.core.threat import Bounds, Composite, Threat, format_budget
from feint.core.threats import BlindSpot

_ABSURD = 1e9
"""So many times the size of the input space, a step starts to overflow."""


def ordered(threat: Threat | Sequence[Threat]) -> list[Threat]:
    """One threat or several of one kind, as a list with the smallest budget first."""
    threats = list(threat) if isinstance(threat, list | tuple) else [threat]
    checked = [item for item in threats if isinstance(item, Threat)]
    if not checked or len(checked) < len(threats):
        raise InputError(f"A threat looks like feint.Linf(8 / 255), or a list of those, not {threat!r:.60}.")
    if len(checked) > 1 and any(isinstance(item, Composite) and not isinstance(item, KindThreat) for item in checked):
        raise InputError("A curve is over budgets in one norm. For the worst case over threats, use feint.Union.")
    if len(checked) > 1 and len({replace(item, eps=1) for item in checked}) > 1:
        raise InputError(
            "The budgets of a curve must share a norm and a grid, and any mask. "
            "For the worst case over norms, use feint.Union."
        )
    if len(checked) > 1 and any(item.eps is None for item in checked):
        raise InputError("A run with no budget finds the whole curve by itself. Give budgets, or none.")
    return sorted(set(checked), key=lambda item: item.radius)


def warnings(threat: Threat, bounds: Bounds) -> list[str]:
    """That a budget seems meant for inputs on another scale."""
    low, high = bounds
    tiny = [ball for ball in threat.members if high - low == 255 and 0 < ball.radius < 1]
    return [
        f"Budgets are on the scale of the inputs, {low:g} to {high:g}, so {ball} is under one grey level. "
        f"If it was meant for inputs from 0 to 1, use {255 * ball.radius:g}."
        for ball in tiny[:1]
    ]


def check(threats: Sequence[Threat], shape: torch.Size, bounds: Bounds) -> None:
    """Refuse threats that make no sense on samples of this shape and range."""
    for threat in threats:
        threat.check(shape)
        for member in threat.members:
            refuse_grey_levels(member.ball if isinstance(member, BlindSpot) else member, shape.numel(), bounds)


def refuse_grey_levels(threat: Threat, entries: int, bounds: Bounds) -> None:
    """Refuse a budget that allows every input and reads like a number of grey levels out of 255, or like nothing."""
    if isinstance(threat, Composite):
        return
    span = bounds[1] - bounds[0]
    if threat.eps is not None and threat.eps > _ABSURD * (reach := threat.diameter(entries, bounds)):
        raise InputError(f"A budget of {threat.eps:g} in {threat.norm} is too large. {reach:.4g} allows any input.")
    if span == 255 and 0 < threat.radius < 1 and (fraction := format_budget(threat.radius)).endswith("/255"):
        raise InputError(
            f"Budgets are on the scale of bounds={bounds}, so {fraction} is under one grey level. "
            f"Give {255 * threat.radius:g}, or {threat.radius:.4f} if you do mean so small a budget."
        )
    # A few times the range is an everyday L2 budget, even where the inputs are so small that it covers them.
    plausible = span if isinstance(threat, Linf) else 4 * span
    if (
        not isinstance(threat, L0)
        and plausible < threat.radius <= 255
        and threat.radius >= threat.diameter(entries, bounds)
    ):
        raise InputError(
            f"A budget of {threat.radius:g} in {threat.norm} allows any input between {bounds[0]:g} and "
            f"{bounds[1]:g}. If it counts grey levels, use {threat.radius * span:g}/255."
        )
