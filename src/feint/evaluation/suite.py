"""AutoAttack (Croce and Hein 2020; in L1, 2021): the published stages at the published budgets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradient import APGD
from feint.attacks.gradient.aim import take_aim, targeted_dlr, wanted_classes
from feint.attacks.minimal import FAB
from feint.attacks.scores import Square
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.result import Check
from feint.core.run import Found, Run, search
from feint.core.threat import Threat
from feint.evaluation.solver import Solver, Tuning
from feint.twin import Views

SUITES = ("autoattack", "autoattack-rand", "autoattack-plus")
_STEPS, _QUERIES, _RIVALS, _DRAWS = 100, 5000, 9, 20
_BATCHES_A_STEP = 2
"""Lanes are added until a step has this many batches, so that its fixed cost is small beside the model's."""


class _PublishedAPGD(APGD):
    """With no shortcut that would move the figure away from the published protocol's."""

    frees_steps = False


class _AimedAPGD(_PublishedAPGD):
    """APGD on the targeted DLR loss, for the one class on `state.rival`."""

    def search(self, run: Run) -> Iterator[None]:
        take_aim(run, run.state.rival)
        return self._starts(run, targeted_dlr)


class _AimedFAB(FAB):
    """FAB along the boundary with the one class on `state.rival`."""

    def search(self, run: Run) -> Iterator[None]:
        run.state.ways = run.state.rival[:, None]
        return self._starts(run)


@dataclass(frozen=True)
class Stage:
    name: str
    attack: Attack
    lanes: int = 1
    """How many independent runs a sample gets."""
    aimed: bool = False
    """Whether each lane has its own class, from the best wrong one down. Otherwise lanes are restarts."""


def stages(version: str, norm: str) -> tuple[Stage, ...]:
    """The protocol, in order."""
    ce, dlr = (Stage(f"APGD-{loss.upper()}", _PublishedAPGD(_STEPS, loss=loss)) for loss in ("ce", "dlr"))
    apgd_t = Stage("APGD-T", _AimedAPGD(_STEPS), _RIVALS, aimed=True)
    fab_t = Stage("FAB-T", _AimedFAB(_STEPS), _RIVALS, aimed=True)
    square = Stage("Square", Square(_QUERIES, fraction=0.8))
    if version == "autoattack-rand":
        return ce, dlr
    if version == "autoattack-plus":
        fab = Stage("FAB", FAB(_STEPS, restarts=5, candidates=_RIVALS))
        return replace(ce, lanes=5), replace(dlr, lanes=5), fab, square, apgd_t, fab_t
    if norm == "L1":
        return replace(ce, lanes=5), replace(apgd_t, lanes=5), fab_t, square
    return ce, apgd_t, fab_t, square


class Suite(Solver):
    """Runs each stage of one of `SUITES` on the samples that the stages before it left unbroken."""

    def __init__(
        self, model: Model, threat: Threat, version: str, x: Tensor, seed: int, tuning: Tuning | None = None
    ) -> None:
        super().__init__(model, [threat], x, seed, tuning)
        views, self._threat, self._stages = _with_gradients(self._views), threat, stages(version, threat.norm)
        self._draws = _DRAWS if views.random and version == "autoattack-rand" else views.plain.draws
        if views.random and version != "autoattack-rand":
            self.notes.append("For a random model, the protocol to cite is autoattack-rand.")
        elif not views.random and version == "autoattack-rand":
            self.notes.append("The model is not random, so autoattack-rand is weaker on it than autoattack.")

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        if self._threat.eps != 0 and not self._run_stages(self._views, ledger, keys, progress):
            self._run_stages(_with_gradients(self._wary()), ledger, keys, progress)
        return []

    def _run_stages(self, views: Views, ledger: Ledger, keys: np.ndarray, progress: Progress) -> bool:
        """False if it stopped because `views` proved misleading."""
        rivals = wanted_classes(replace(views.scoring, draws=self._draws).scores(ledger.wide), ledger.goal, _RIVALS)
        for stage in self._stages:
            oracle = replace(views.scoring if stage.attack.access == "scores" else views.precise, draws=self._draws)
            lanes, done = min(stage.lanes, rivals.shape[1]) if stage.aimed else stage.lanes, 0
            while done < lanes and len(rows := ledger.open().nonzero()[:, 0]):
                progress(stage.name, done / lanes)
                width = min(max(_BATCHES_A_STEP * oracle.batch // len(rows), 1), lanes - done)
                every, found = self._run_lanes(oracle, ledger, stage, rows, range(done, done + width), keys, rivals)
                refused = ledger.open()[every].nonzero()[:, 0]
                if views is self._views and views.misled(ledger.goal[every[refused]], found[refused]):
                    return False
                done += width
            progress(stage.name, 1.0)
        return True

    def _run_lanes(
        self, oracle: Oracle, ledger: Ledger, stage: Stage, rows: Tensor, lanes: range, keys: np.ndarray, rivals: Tensor
    ) -> tuple[Tensor, Found]:
        """Run lanes side by side, and submit them in order, which gives the examples of one lane after another."""
        every, lane = rows.repeat(len(lanes)), rows.new_tensor(lanes).repeat_interleave(len(rows))
        found = search(
            stage.attack,
            oracle,
            self._threat,
            ledger.wide[every],
            ledger.goal[every],
            derive(keys[every.cpu().numpy()], stage.name, lane.cpu().numpy()),
            state={"rival": rivals[every, lane]} if stage.aimed else None,
        )
        ledger.charge(every, found)
        for at in torch.arange(len(every), device=rows.device).split(len(rows)):
            # FAB has no gain where its nearest example is beyond the budget.
            at = at[ledger.open()[rows] & (found.gain[at] > -torch.inf)]
            ledger.submit(every[at], found.x[at], stage.name)
        # A search that NaN cut short must not pass for one that found nothing.
        ledger.fail(every[found.gain.isposinf()])
        return every, found


def _with_gradients(views: Views) -> Views:
    if views.access != "gradients":
        raise InputError(
            f"AutoAttack needs gradients, and the model gives only {views.access}. "
            "Leave the suite out, and feint searches with what the model has."
        )
    return views
