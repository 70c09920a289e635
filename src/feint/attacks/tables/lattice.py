"""The nearest point of a polyhedron where some variables are integers or categories, by mixed-integer programming.

In L2 the squares are replaced by tangents, and more are added until the bound meets the best point (Duran and
Grossmann 1986).
"""

import math
from dataclasses import replace

import numpy as np
from scipy import optimize

from feint.attacks.tables.polyhedron import Nearest, Polyhedron
from feint.attacks.tables.question import Question
from feint.attacks.tables.simplex import Undecided, is_infeasible
from feint.attacks.tables.space import Space

_GAP = 1e-6
"""What is given up for the solver's tolerances, as a share of the cost."""
_UNIT = 100
"""The least that the answer costs in the program, to keep it well above those tolerances."""
_MOST_TANGENTS = 60
_NEW_FACES = 32


def nearest_whole(region: Polyhedron, space: Space, question: Question, beyond: float) -> Nearest:
    """As `Polyhedron.nearest`."""
    floors, power = region.floors(space), 1 if space.power == math.inf else space.power
    if (floor := floors.max()) > beyond or floor == math.inf:
        return Nearest(floor)
    if floor == 0:
        return Nearest(0, np.zeros(len(space)), {})
    relaxed = region.relaxed(space).nearest(beyond, question.seconds)
    if relaxed.bound > beyond or relaxed.bound == math.inf:
        return Nearest(relaxed.bound)
    # A floor can be next to nothing, which is no scale for whole steps.
    step = 1 / space.unit[space.whole & (space.scale > 0)].max()
    unit = max(relaxed.bound, 1e-3 * step) / _UNIT ** (1 / power)
    tangents = [np.full(len(space), sign * float(size)) for sign in (-1, 1) for size in 4.0 ** np.arange(-1, 4)]
    active = np.argsort(-floors, kind="stable")[:_NEW_FACES]
    best, distance, bound = Nearest(0), math.inf, relaxed.bound
    for _ in range(_MOST_TANGENTS):
        found = _program(region, active, space, question, unit, tangents, beyond)
        if found is None:
            return best._replace(bound=max(bound, min(beyond * (1 + _GAP / 4), distance * (1 - _GAP))))
        cost, change, options = found
        bound = max(bound, unit * (max(cost, 0) * (1 - _GAP)) ** (1 / power))
        whole = np.where(space.whole, (change * space.unit).round() / space.unit, 0)
        need = region.need - region.weights @ whole - sum(region.gains[v][:, o] for v, o in options.items())
        rest = replace(region, weights=region.weights * ~space.whole, need=need).nearest(math.inf, question.seconds)
        tangents.append(change / unit)
        if rest.change is not None:
            tangents.append((whole + rest.change) / unit)
            moved = [(option != question.origin[v]) / space.unit[v] for v, option in options.items()]
            if (size := float(space.size(np.r_[whole + rest.change, moved]))) < distance:
                best, distance = Nearest(0, whole + rest.change, options), size
        short = need - region.weights @ (change - whole)
        short[active] = 0
        new = np.argsort(-short, kind="stable")[: min(_NEW_FACES, (short > 0).sum())]
        settled = distance <= bound * (1 + 4 * _GAP) or (distance <= beyond and not question.minimal)
        if settled or (len(new) == 0 and (power == 1 or rest.change is None)):
            break
        active = np.r_[active, new]
    return best._replace(bound=min(bound, distance))


def _program(
    region: Polyhedron,
    faces: np.ndarray,
    space: Space,
    question: Question,
    unit: float,
    tangents: list[np.ndarray],
    beyond: float,
) -> tuple[float, np.ndarray, dict[int, int]] | None:
    """A bound on the cost, and a solution. The variables are the changes, the options, and the costs."""
    count, linf = len(space), space.power == math.inf
    power, stride = 1 if linf else space.power, np.where(space.whole, 1 / space.unit, unit)
    sizes = [gains.shape[1] for gains in region.gains.values()]
    owner = np.repeat(np.array(list(region.gains), int), sizes)
    option = np.concatenate([np.arange(0), *map(np.arange, sizes)])
    member, paid = 1.0 * (owner == np.arange(count)[:, None]), np.ones((count, 1)) if linf else np.eye(count)
    switch = member * (option != question.origin[owner]) * (stride[owner] / unit) ** power
    gains = np.hstack([region.weights[faces] * stride, *(gains[faces] for gains in region.gains.values())])
    scale = np.abs(gains).max(1).clip(1e-300)
    slopes = [(2 * at, at**2) for at in tangents] if power == 2 else [(np.full(count, s), 0.0) for s in (-1, 1)]
    chosen = member[list(region.gains)]
    cost = np.r_[np.zeros(gains.shape[1]), np.ones(paid.shape[1])]
    rows = [
        (np.c_[gains / scale[:, None], np.zeros((len(faces), paid.shape[1]))], region.need[faces] / scale, math.inf),
        (np.c_[np.zeros((count, count)), switch, -paid], -math.inf, 0),
        (np.c_[np.zeros((len(chosen), count)), chosen, np.zeros((len(chosen), paid.shape[1]))], 1, 1),
        (cost, 0, (beyond / unit) ** power * (1 + _GAP)),
        *((np.c_[np.diag(slope * stride / unit), 0 * switch, -paid], -math.inf, end) for slope, end in slopes),
    ]
    down, up = (np.where(room > 1e15 * stride, math.inf, room / stride) for room in (region.down, region.up))
    down, up = (np.where(space.whole, room.round(), room) for room in (down, up))
    found = optimize.milp(
        cost,
        integrality=np.r_[space.whole, np.ones(len(owner)), np.zeros(paid.shape[1])],
        bounds=optimize.Bounds(
            np.r_[-down, np.zeros(len(cost) - count)], np.r_[up, np.ones(len(owner)), np.full(paid.shape[1], math.inf)]
        ),
        constraints=rows,
        options={"time_limit": question.seconds, "mip_rel_gap": _GAP, "presolve": False},
    )
    if is_infeasible(found):
        return None
    if found.x is None or found.mip_dual_bound is None:
        raise Undecided
    taken = found.x[count : count + len(owner)] > 0.5
    return found.mip_dual_bound, found.x[:count] * stride, dict(zip(owner[taken], option[taken], strict=True))
