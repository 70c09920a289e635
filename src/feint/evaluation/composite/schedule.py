"""What `evaluate` tries under each transformation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from feint.attacks.spatial import FlowRS, PatchPGD, PatchRS, SpatialSearch, StAdv
from feint.core.errors import InputError
from feint.core.oracle import Oracle
from feint.core.result import Check
from feint.core.threats import Flow, Patch, Rotation
from feint.evaluation.composite.flow_climb import FlowClimb
from feint.evaluation.composite.stage import Stage
from feint.evaluation.search.efforts import Effort
from feint.twin.under import stand_in

_RETRIES, _LEAST_ROWS, _BLACK_BOX_QUERIES = 3, 16, 100
_MOST_PLACES = 24
_CLEAR_LEAD = 0.25
"""The share of the median margin by which queries must beat gradients for that to count."""

Round = Callable[[Tensor], None]


def search_transformation(stage: Stage, effort: Effort) -> list[Check]:
    """Every survivor gets a fixed minimum. The nearest get more, for as long as that breaks any."""
    threat, views = stage.threat, stage.views
    if len(stage.survivors()) == 0:
        return []
    if not isinstance(threat, Rotation | Flow | Patch):
        raise InputError(f"evaluate has no search for {threat.norm}. Run an attack of your own with feint.attack.")
    if isinstance(threat, Rotation):
        checks = _rounds(stage, effort, _rotations(stage, effort))
    elif views.access != "gradients":
        checks = _rounds(stage, effort, _queries(stage, effort))
    else:
        views.soften_for(stand_in(threat, views.model.bounds))
        checks = _rounds(stage, effort, (_flows if isinstance(threat, Flow) else _patches)(stage, effort))
        checks += _black_box(stage, effort)
    stage.conclude("close calls")
    return checks


def _rotations(stage: Stage, effort: Effort) -> Round:
    views, queries = stage.views, _budget(stage, effort) // 10
    # A random model pays several draws for each point.
    angles, shifts = (11, 3) if views.random else (30 * effort.stretch + 1, 4 * min(effort.stretch, 2) + 1)
    stage.launch(SpatialSearch(angles, shifts, queries), views.fast, stage.survivors())
    return partial(stage.launch, SpatialSearch(queries=queries), views.scoring, warm=True)


def _flows(stage: Stage, effort: Effort) -> Round:
    views, steps = stage.views, 14 * effort.stretch
    rivals = max(1, effort.rivals // views.plain.draws)

    def polish(rows: Tensor, oracle: Oracle) -> None:
        stage.launch(FlowClimb(steps, step_size=0.5), oracle, rows, warm=True, softness=0.5)
        stage.launch(StAdv(2 * steps, smoothness=0), oracle, rows, warm=True)

    def again(rows: Tensor) -> None:
        stage.launch(FlowClimb(2 * steps, rivals, 1), views.fast, rows, softness=1)
        polish(rows, views.precise)

    stage.launch(FlowClimb(steps, rivals), views.fast, stage.survivors(), softness=2)
    polish(stage.survivors(), views.fast)
    return again


def _patches(stage: Stage, effort: Effort) -> Round:
    views, steps = stage.views, 8 * min(effort.stretch, 2)
    restarts = max(4, 3 * effort.rivals // views.plain.draws)
    wide = PatchPGD(steps, restarts, probes=_budget(stage, effort) * 3 // 10)
    stage.launch(wide, views.fast, stage.survivors(), softness=0.5)
    stage.launch(PatchPGD(2 * steps, restarts // 3), views.fast, stage.survivors(), warm=True, softness=0.1)

    def again(rows: Tensor) -> None:
        stage.launch(wide, views.fast, rows, softness=0.2)
        stage.launch(PatchPGD(3 * steps, restarts // 3, 0.4), views.precise, rows, warm=True)

    return again


def _queries(stage: Stage, effort: Effort) -> Round:
    """Several short searches, since each settles on one class and one place. Then a long one from the best."""
    short, long = (_random_search(stage, _budget(stage, effort) // parts) for parts in (8, 2))
    if isinstance(stage.threat, Patch):
        # The fewer values a patch has, the sooner a place is exhausted.
        restarts = min(max(long.queries // (6 * stage.best.shape[1]), 4), _MOST_PLACES)
        stage.launch(PatchRS(long.queries, restarts), stage.views.scoring, stage.survivors())
    else:
        for _ in range(4):
            stage.launch(short, stage.views.scoring, stage.survivors())
    stage.launch(long, stage.views.scoring, stage.survivors(), warm=True)

    def again(rows: Tensor) -> None:
        stage.launch(short, stage.views.scoring, rows)
        stage.launch(short, stage.views.scoring, rows, warm=True)

    return again


def _rounds(stage: Stage, effort: Effort, again: Round) -> list[Check]:
    count, idle, rows = max(_LEAST_ROWS, int(effort.share * len(stage.survivors()))), 0, stage.survivors()[:0]
    for _ in range(_RETRIES * effort.patience):
        again(rows := stage.nearest(count))
        idle = 0 if stage.fallen(rows).any() else idle + 1
        if idle == effort.patience:
            break
        # A sample that looked far has fallen, so the ranking is a poor guide: look wider.
        count *= 2 if stage.fallen(rows[len(rows) // 2 :]).any() else 1
    meaning = "Longer searches were still breaking samples, so a higher effort may lower the figure a little."
    return [Check("More steps gain nothing", len(rows), int(stage.fallen(rows).sum()), meaning)]


def _black_box(stage: Stage, effort: Effort) -> list[Check]:
    """Try queries on the nearest survivors and the farthest. If they do better, every survivor gets them."""
    views, rows = stage.views, stage.nearest(len(stage.x))
    if len(rows) == 0:
        return []
    tried = torch.cat([rows[:_LEAST_ROWS], rows[-_LEAST_ROWS:]]).unique()
    enough = stage.gain + _CLEAR_LEAD * stage.gain[rows].abs().median() + 2 * views.fast.tolerance
    for warm in (False, True):
        stage.launch(_random_search(stage, _BLACK_BOX_QUERIES // views.plain.draws), views.scoring, tried, warm=warm)
    # On a random model the best of many noisy answers is ahead by luck alone.
    ahead = not views.random and bool((stage.gain > enough)[tried].any())
    if ahead or stage.fallen(tried).any() or not views.gradients_agree:
        _queries(stage, effort)
        tried = rows
    meaning = "The gradients mislead in places, and queries are a weaker tool, so the figure may be too high."
    return [Check("Black box does not beat white box", len(tried), int(stage.fallen(tried).sum()), meaning)]


def _random_search(stage: Stage, queries: int) -> FlowRS | PatchRS:
    return FlowRS(queries) if isinstance(stage.threat, Flow) else PatchRS(queries, 1)


def _budget(stage: Stage, effort: Effort) -> int:
    return effort.queries // stage.views.plain.draws
