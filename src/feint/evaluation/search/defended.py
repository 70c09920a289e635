"""What `evaluate` adds to its search where the model has defenses, or can reject."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from feint.core.attack import ACCESS, Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.norms import L0
from feint.core.threat import Threat
from feint.defenses.survey import Survey
from feint.evaluation.search.board import Board
from feint.evaluation.search.climb import Recipe
from feint.evaluation.search.distances import DistanceSearch
from feint.evaluation.search.efforts import Effort
from feint.evaluation.search.evasion import Evasion, NearEvasion, leeway_of
from feint.evaluation.search.leads import clean_leads, temperature_of
from feint.evaluation.search.queries import square
from feint.evaluation.search.squeeze import Squeeze
from feint.twin import Views

_BLIND = Recipe(12, softness=1, step_size=1, noise=0)
_ONWARD = Recipe(12, softness=0.5, step_size=0.5, last_step_size=0.03, momentum=0.5, noise=0, warm=True)
_STRAIGHT = Recipe(20, softness=1, step_size=1, last_step_size=0.05, momentum=0.5, noise=0)
_CREEP = Recipe(50, softness=1, step_size=0.1, last_step_size=0.01, momentum=0.7, noise=0)
_ONWARD_QUERIES = 100
_CREEPING_ROWS = 8


class DefenseSearch:
    """The attacks that defenses declare, and those that suit any. `bare` is the views of the model without them."""

    def __init__(self, survey: Survey, bare: Views | None, effort: Effort, rejects: bool) -> None:
        self._survey, self._bare, self._effort, self._rejects = survey, bare, effort, rejects
        self._transforms = any(d.writes("forward") or d.writes("transform") for d in survey.defenses)

    @classmethod
    def of(cls, model: Model, x: Tensor, bare: Views | None, effort: Effort) -> Self | None:
        """For a bound model and a few of its inputs, if it has any defense."""
        survey, rejects = Survey.of(model, x), model.reject is not None
        return cls(survey, bare, effort, rejects) if survey.defenses or rejects else None

    @property
    def note(self) -> str:
        defenses = self._survey.defenses
        ways = {
            "surrogate gradients (BPDA)": any(d.writes("surrogate") or d.writes("transform") for d in defenses),
            "gradients averaged over draws (EOT)": any(d.random for d in defenses),
            "steps against classifier and detector together": self._rejects,
            "their own attacks": any(d.writes("propose") or d.writes("attacks") for d in defenses),
            "examples made without them": self._bare is not None,
        }
        used = "; ".join(way for way in ways if ways[way]) or "their own gradients"
        return f"The defenses were attacked as a whole, with {used}."

    def within_budget(self, board: Board) -> None:
        views = board.views
        if views.access == "gradients" and self._transforms:
            with self._survey.straight_through():
                board.climb("straight through", self._effort.stretched(_STRAIGHT), board.survivors())
        if self._bare is not None and self._bare.access == "gradients" and len(rows := board.survivors()):
            blind = board.blind(self._bare, self._effort.stretched(_BLIND), rows)
            self._onward(board, "from the undefended model", rows, blind)
        if len(rows := board.survivors()):
            # What was fitted to the data lets real samples through, however it treats the marks of an attack.
            self._onward(board, "from a sample of another class", rows, board.ledger.nearest_rivals()[rows])
        if len(rows := board.survivors()):
            for name, proposal in self._proposals(board.x[rows], board.goal[rows], board.threat):
                self._onward(board, name, rows, proposal)
                if len(board.survivors()) == 0:
                    break
        if views.access == "gradients" and self._rejects:
            self._creep(board)
        for attack in self._attacks(views, board.threat):
            start = board.ledger.nearest_rivals() if attack.needs_start else None
            oracle = views.precise if attack.access == "gradients" else views.scoring
            board.launch(attack.name, attack, oracle, board.survivors(), start=start)

    def without_budget(self, search: DistanceSearch) -> None:
        ledger, rows, views = search.ledger, search.rows, search.views
        if views.access == "gradients":
            leads = clean_leads(views, ledger, rows)[rows]
            manner = views.softness, temperature_of(leads), lambda rows, leads: None
            if self._transforms:
                with self._survey.straight_through():
                    squeeze = Squeeze(self._effort.stretched(_STRAIGHT), *manner)
                    search.launch("straight through", squeeze, views.fast, rows)
            if self._rejects:
                rivals = leads.topk(min(self._effort.rivals // 3, ledger.goal.ways(leads.shape[1]))).indices
                lanes, aims = rows.repeat(rivals.shape[1]), None if ledger.goal.targeted else rivals.T.flatten()
                evasion = NearEvasion(self._effort.stretched(_CREEP), *manner, leeway_of(ledger.wide))
                search.launch("evasion", evasion, views.fast, lanes, aims)
        for name, proposal in self._proposals(ledger.wide[rows], ledger.goal[rows], search.typical_threat()):
            search.close_in(name, ledger.wide.index_copy(0, rows, proposal))
        for attack in self._attacks(views, search.typical_threat()):
            start = ledger.nearest_rivals() if attack.needs_start else None
            if attack.minimal:
                search.launch(attack.name, attack, views.precise, rows, start=start)
            else:
                search.step_down(attack, start)

    def _creep(self, board: Board) -> None:
        """Evasion for every survivor, then towards each rival for the nearest few, and for more while any falls."""
        attack = Evasion(**vars(board.climber(self._effort.stretched(_CREEP))), leeway=leeway_of(board.x))
        board.launch("evasion", attack, board.views.fast, board.survivors())
        untried, count = torch.ones_like(board.gain, dtype=torch.bool), _CREEPING_ROWS
        while not board.goal.targeted:
            rows = board.nearest(len(untried))
            rows = rows[untried[rows] & ~board.fallen(rows)][:count]
            rivals = board.clean_leads[rows].topk(min(self._effort.rivals, board.ways)).indices
            board.launch("evasion", attack, board.views.fast, rows.repeat(rivals.shape[1]), rivals=rivals.T.flatten())
            if not board.fallen(rows).any():
                break
            untried[rows], count = False, 4 * count

    def _onward(self, board: Board, method: str, rows: Tensor, start: Tensor) -> None:
        """Try `start`, and search on from it."""
        start = board.x.index_copy(0, rows, start)
        if board.views.access == "gradients":
            board.launch(method, board.climber(self._effort.stretched(_ONWARD)), board.views.fast, rows, start=start)
        else:
            board.launch(method, board.climber(replace(_ONWARD, steps=0)), board.views.scoring, rows, start=start)
            square(board, rows, _ONWARD_QUERIES, warm=True)

    def _proposals(self, x: Tensor, goal: Goal, threat: Threat) -> Iterator[tuple[str, Tensor]]:
        if (stack := self._survey.front) is None:
            return
        low, high = stack.model.bounds
        threat = threat if isinstance(threat, L0) else replace(threat, eps=threat.radius / (high - low))
        for defense, behind in stack.stages():
            for proposal in defense.propose((x - low) / (high - low), replace(goal, reject=None), threat, behind):
                if not isinstance(proposal, Tensor) or proposal.shape != x.shape:
                    raise InputError(f"{defense.name}'s proposals must be tensors shaped like the x that it is given.")
                yield f"{defense.name}'s proposals", torch.nan_to_num(proposal.detach().to(x)) * (high - low) + low

    def _attacks(self, views: Views, threat: Threat) -> Iterator[Attack]:
        for defense in self._survey.defenses:
            for attack in defense.attacks(threat):
                if threat.norm in attack.norms and ACCESS.index(attack.access) <= ACCESS.index(views.access):
                    yield attack
