"""The jobs behind `evaluate` and `attack`, where some member of the threat is a transformation."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.imaging.layout import upright
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.progress import Progress, part_of, unheard
from feint.core.result import Check
from feint.core.threat import Threat
from feint.core.threats import BlindSpot, Flow, Patch, Physical, Transformation
from feint.evaluation.composite.nested import Nested
from feint.evaluation.composite.schedule import search_transformation
from feint.evaluation.composite.stage import Stage
from feint.evaluation.evaluator import Evaluator
from feint.evaluation.single import SingleAttack, oracle_for
from feint.evaluation.solver import Tuning


def evaluator_for(threats: Sequence[Threat]) -> type[Evaluator]:
    return MemberEvaluator if any(isinstance(member, Transformation) for member in threats[-1].members) else Evaluator


def attacker_for(threat: Threat) -> type[SingleAttack]:
    if isinstance(threat.digital, BlindSpot):
        return BlindSpotAttack
    return TransformationAttack if isinstance(threat.digital, Transformation) else SingleAttack


class MemberEvaluator(Evaluator):
    """Searches each member on the samples that the earlier ones left."""

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        checks, members = [], self._threats[0].members
        for done, member in enumerate(members):
            tell = part_of(progress, done, len(members))
            rows = ledger.open().nonzero()[:, 0]
            if len(rows) == 0:
                break
            if isinstance(member, Flow) and self._views.access != "labels" and upright(ledger.x[:1]).shape[1] == 1:
                made, lost = self._search_ball(ledger, member, rows, keys, tell)
                # A model that rounds can tell a flow's rendering from the example that it stands for.
                checks += made + (self._search_transformation(ledger, member, keys, tell) if lost else [])
            elif isinstance(member, Transformation) and not isinstance(member, BlindSpot):
                if isinstance(member, Patch) and member.posed:
                    nested = Nested(ledger, member, rows)
                    self._search_transformation(nested.ledger, member.square_on, keys[rows.cpu().numpy()], unheard)
                    nested.hand_in()
                checks += self._search_transformation(ledger, member, keys, tell)
            else:
                checks += self._search_ball(ledger, member, rows, keys, tell)[0]
        return checks

    def _search_transformation(
        self, ledger: Ledger, member: Transformation, keys: np.ndarray, progress: Progress
    ) -> list[Check]:
        done = 0.0

        def tell(name: str, share: float) -> None:
            # The number of attacks depends on what they find, so each counts for a third of what is left.
            nonlocal done
            progress(name, reached := done + (1 - done) * share / 3)
            done = reached if share == 1 else done

        stage = Stage(self._views, ledger, member, keys, tell)
        checks = search_transformation(stage, self._effort)
        if stage.misled:
            checks = search_transformation(Stage(self._wary(), ledger, member, keys, tell), self._effort)
        if self._bare is not None and ledger.open().any():
            self._ignore_defenses(self._bare, ledger, member, keys)
        return checks

    def _ignore_defenses(self, bare: Evaluator, ledger: Ledger, member: Transformation, keys: np.ndarray) -> None:
        """Search the model without them, past the first success there, and try what that finds."""
        rows, views = ledger.open().nonzero()[:, 0], bare._views
        with views.model.borrowed(int(keys[0])):
            own = Ledger(views.exact, [member], ledger.x[rows], *ledger.classes(rows), random=views.random)
            stage = Stage(views, own, member, keys[rows.cpu().numpy()], unheard)
            stage.misled = True
            search_transformation(stage, self._effort)
        tried = stage.gain.isfinite()
        ledger.submit_under(member, rows[tried], stage.best[tried], "ignoring the defenses")
        ledger.forward[rows] += own.forward
        ledger.backward[rows] += own.backward

    def _search_ball(
        self, ledger: Ledger, member: Threat, rows: Tensor, keys: np.ndarray, progress: Progress
    ) -> tuple[list[Check], bool]:
        """The checks, and whether any break in the ball was none under the member."""
        solver, nested = copy.copy(self), Nested(ledger, member, rows)
        solver._bare = copy.copy(self._bare)
        for one in filter(None, (solver, solver._bare)):
            one._threats = list(nested.ledger.threats)
        checks = Evaluator._search(solver, nested.ledger, keys[rows.cpu().numpy()], progress)
        return checks, not nested.hand_in()


class TransformationAttack(SingleAttack):
    """One attack that hands in parameters."""

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        attack, threat = self._attack, self._threats[0]
        assert isinstance(threat, Transformation)
        stage = Stage(self._views, ledger, threat, keys, progress)
        self._launch(stage)
        if stage.misled:
            self._launch(stage := Stage(self._wary(), ledger, threat, keys, progress))
        stage.conclude(attack.name)
        return []

    def _launch(self, stage: Stage) -> None:
        views, attack, rows = stage.views, self._attack, stage.survivors()
        if attack.access == "gradients" and views.coarse is not None:
            # Whatever the twin cannot settle gets the whole attack again, so that it costs no strength.
            stage.launch(attack, views.coarse, rows)
            rows = rows[stage.gain[rows] >= -views.coarse.tolerance]
        stage.launch(attack, oracle_for(attack, views), rows)


class BlindSpotAttack(SingleAttack):
    """Any attack on the threat's ball, around the inputs once they are scaled and shifted."""

    def __init__(
        self, model: Model, threat: Threat, attack: Attack, x: Tensor, seed: int, tuning: Tuning | None = None
    ) -> None:
        spot = threat.digital
        assert isinstance(spot, BlindSpot)
        ball = replace(threat, threat=spot.ball) if isinstance(threat, Physical) else spot.ball
        super().__init__(model, ball, attack, x, seed, tuning)
        self._threats = [spot]

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        nested = Nested(ledger, self._threats[0], torch.arange(len(ledger.x), device=ledger.x.device))
        checks = super()._search(nested.ledger, keys, progress)
        nested.hand_in()
        return checks
