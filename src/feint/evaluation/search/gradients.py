"""The search where there are gradients: a fixed minimum for every sample, then more where the evidence calls for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.result import AUDIT, AUDIT_ROUNDS, Check
from feint.evaluation.search import portfolio
from feint.evaluation.search.allocation import Allocator, Arm
from feint.evaluation.search.board import Board
from feint.evaluation.search.climb import Recipe
from feint.evaluation.search.efforts import Effort
from feint.evaluation.search.linearization import Linearization

_SCREENING_GAP, _ESTIMATED_GAP = 2.5, 0.5
_MIN_TARGETED_FRACTION = 0.3
_SCATTER_GAP, _POLISH_GAP, _LAST_GAP = 0.07, 0.05, 0.02
_MIN_PROGRESS = 0.15
"""The fraction of its gap that a round of polishing must close for a sample to get another."""
_BOUNDARY_GAP = 0.002
"""A sample within this gap gets another round in any case."""
_SCATTER_TRIALS, _MAX_LAST_RUNS = 10, 8
_LONG_RUNS_PER_BREAK = 20
_MAX_ROUNDS, _LAST_ROUNDS = 12, 4
_SMALL_MODEL_FLOPS = 1e7


class GradientSearch:
    """The stages for one shard and budget. Creating it runs the untargeted attacks that every sample gets."""

    def __init__(self, board: Board, effort: Effort) -> None:
        self._board, self._effort, self._portfolio = board, effort, portfolio.get_portfolio(board.threat.norm)
        for name, recipe in self._portfolio.opening.items():
            board.climb(name, effort.stretched(recipe), board.survivors())
        self._allocator = Allocator(board, self._select_classes(), effort.allocation_scale)
        self._arms: list[Arm] = []
        """Those that take part in the rounds."""
        self._max_gap = 0.0
        """The largest gap that the last stage showed it could close."""
        self._restart_break_count = 0
        self._warm_arm: Arm | None = None
        """The restarts from each sample's best point, which other attacks keep moving."""

    @property
    def trial_size(self) -> int:
        """The number of runs with which an attack is tried. It falls with the square root of the model's cost."""
        effort = self._effort
        affordable = effort.min_runs * min(1, math.sqrt(_SMALL_MODEL_FLOPS / max(self._board.views.flops, 1)))
        return math.ceil(
            max(affordable, max(effort.min_runs / 8, 2), effort.trial_fraction * len(self._board.survivors()))
        )

    def run_targeted(self) -> None:
        """Find each sample's nearest target classes by successive halving (Jamieson and Talwalkar 2016)."""
        board, allocator = self._board, self._allocator
        if board.ways > 1 and len(board.survivors()):
            self._screen_classes()
        arm = self._create_arm("targeted", self._portfolio.targeted, self._portfolio.targeted_gap, restarts=False)
        # The nearest pairs have little left to gain, so those behind them show how much screening has missed.
        pairs, due_count = allocator.rank_runs(arm, len(board.survivors()))
        due_count = max(due_count, int(_MIN_TARGETED_FRACTION * len(board.survivors())))
        behind = pairs[due_count:]
        stride = math.ceil(len(behind) / max(2 * self.trial_size, 1)) or 1
        arm.max_gap = 0.0
        allocator.run_arm(arm, torch.cat([pairs[:due_count], behind[::stride]]))
        self._run_rounds([arm])
        self._max_gap = arm.max_gap

    def run_restarts(self) -> None:
        """Try each attack on the nearest pairs and on random samples, then let the evidence allocate the rest."""
        allocator, survivor_count = self._allocator, len(self._board.survivors())
        for name, recipe in self._portfolio.restarts.items():
            arm = self._create_arm(name, recipe, self._portfolio.restart_gap)
            if not self._arms:
                arm.max_gap = max(arm.max_gap, self._max_gap)
            self._arms.append(arm)
            if recipe.warm:
                self._warm_arm = arm
            explored = allocator.get_nearest_pairs(self._board.sample_survivors(self.trial_size // 2))
            nearest, _ = allocator.rank_runs(arm, self.trial_size - len(explored))
            allocator.run_arm(arm, torch.cat([nearest[: self._get_round_size()], explored]))
        self._run_rounds(self._arms)
        self._restart_break_count = survivor_count - len(self._board.survivors())

    def run_longer(self) -> Check:
        """Give the nearest pairs long runs, and more pairs for as long as that succeeds."""
        arm = self._create_arm("longer runs", portfolio.LONG, 0)
        # Where restarts have broken samples the loss has many local maxima, and some take a long run to reach.
        earned = min(_LONG_RUNS_PER_BREAK * self._restart_break_count, 5 * self.trial_size)
        self._allocator.run_arm(arm, self._allocator.rank_runs(arm, math.ceil(self.trial_size / 2) + earned)[0])
        if self._warm_arm is not None and earned:
            self._allocator.run_arm(self._warm_arm, self._allocator.rank_runs(self._warm_arm, earned)[0])
        self._arms.append(arm)
        broken_count = self._run_rounds(self._arms)
        meaning = "The search reached its limit while it was still breaking samples. A higher effort lowers the figure."
        return Check("More steps gain nothing", int(arm.attempts.any(1).sum()) + broken_count, broken_count, meaning)

    def polish(self) -> None:
        """Refine the samples near the boundary, where the local maximum at which a run ends decides the result."""
        board, effort = self._board, self._effort
        if self._portfolio.scatter is not None:
            rows, classes = (part[: self.trial_size] for part in self._find_near_pairs(_SCATTER_GAP))
            count = _SCATTER_TRIALS * min(self.trial_size, effort.min_runs)
            board.climb("sparse starts", self._portfolio.scatter, rows.repeat(count), classes.repeat(count))
        rows, classes = self._find_near_pairs(_POLISH_GAP)
        board.climb("close calls", effort.stretched(portfolio.POLISH), rows, classes)
        rows, run_count = rows.unique(), min(math.ceil(self.trial_size / 2), _MAX_LAST_RUNS)
        for _ in range(_LAST_ROUNDS * effort.patience):
            rows = rows[~board.is_settled(rows)]
            before = board.gain[rows]
            counts = (run_count * _LAST_GAP * self._allocator.unit[rows] / before.abs()).nan_to_num(1)
            lanes = rows.repeat_interleave(counts.clamp(1, run_count).round().long())
            board.climb("close calls", effort.stretched(portfolio.LAST), lanes, board.leads[lanes].argmax(1))
            tolerated = (-_BOUNDARY_GAP * self._allocator.unit[rows]).minimum((1 - _MIN_PROGRESS) * before)
            rows = rows[board.gain[rows] > tolerated]

    def audit(self) -> Check:
        """Test the search with independent attacks on a random sample of the unbroken rows.

        An attack that breaks one of them is run on all, and joins the rounds. A new sample is then audited.
        """
        board, allocator = self._board, self._allocator
        attacks = portfolio.build_audit_attacks(board.threat.norm, board.goal.targeted, self._effort.stretch)
        arms = [
            allocator.create_arm(
                partial(self._run_attack, name, attack), 0, restarts=not attack.minimal, targeted=False
            )
            for name, attack in attacks.items()
        ]
        self._arms += arms
        for _ in range(AUDIT_ROUNDS):
            rows = board.sample_survivors(self.trial_size)
            for arm in arms:
                if allocator.run_arm(arm, allocator.get_nearest_pairs(rows[~board.is_settled(rows)])):
                    allocator.run_arm(arm, allocator.get_nearest_pairs(board.sample_survivors(len(board.x))))
            self._run_rounds(self._arms)
            if (broken_count := int(board.is_settled(rows).sum())) == 0:
                break
        meaning = "Independent attacks kept finding examples that the search had missed, so the figure is too high."
        # The result bounds its error from the audit under the whole of its largest threat alone.
        name = AUDIT if board.threat is board.ledger.threats[-1] else f"{AUDIT} in {board.threat}"
        return Check(name, len(rows), broken_count, meaning)

    def restart_from_best(self) -> None:
        """Continue with gradients from the best points, after another kind of attack has improved on them."""
        self._board.climb("warm starts", self._effort.stretched(portfolio.POLISH), self._board.survivors())

    def _screen_classes(self) -> None:
        """Give a few steps to each pair that is near, or that a linear estimate expects to come near."""
        board, allocator = self._board, self._allocator
        recipe = replace(portfolio.SCREENING, steps=self._effort.screening_steps)
        arm = allocator.create_arm(partial(board.climb, "targeted", recipe), _SCREENING_GAP, restarts=False)
        # The opening has covered each sample's nearest class, which comes first here.
        order = allocator.get_gaps().argsort(stable=True)
        arm.attempts.scatter_(1, order[:, :1], 1)
        order = order[:, 1:]
        estimates = board.gain.new_full(order.shape, -torch.inf)
        attack = Linearization(board.views.softness, allocator.classes.gather(1, order), estimates)
        board.launch("targeted", attack, board.views.fast, board.survivors())
        rows, columns = (estimates > -_ESTIMATED_GAP * allocator.unit[:, None]).nonzero().T
        promising = rows * allocator.classes.shape[1] + order[rows, columns]
        near, _ = allocator.rank_runs(arm, len(board.survivors()))
        allocator.run_arm(arm, torch.cat([near, promising]).unique())
        self._run_rounds([arm])

    def _run_rounds(self, arms: Sequence[Arm]) -> int:
        """Run `arms` until none has runs within its limits. Return the samples broken in the last round."""
        for _ in range(_MAX_ROUNDS * self._effort.patience):
            launch_count = broken_count = 0
            for arm in arms:
                # A launch has a fixed cost, so a small one is filled up, or else skipped if the arm has stalled.
                pairs, due_count = self._allocator.rank_runs(arm, size := self.trial_size)
                if due_count >= (1 if arm.succeeded else size / 4):
                    launch_count += 1
                    broken_count += self._allocator.run_arm(
                        arm, pairs[: self._get_round_size() if arm.restarts else None]
                    )
            if launch_count == 0:
                break
        return broken_count

    def _get_round_size(self) -> int:
        return max(len(self._board.survivors()), 4 * self.trial_size)

    def _find_near_pairs(self, max_gap: float) -> tuple[Tensor, Tensor]:
        """Return the rows and classes within `max_gap`, or within the rounding of the fast forward, nearest first."""
        board, rows = self._board, self._board.survivors()
        gaps = (board.leads[rows].abs() - 2 * board.views.fast.tolerance) / self._allocator.unit[rows, None]
        indices, classes = (gaps < max_gap).nonzero().T
        order = gaps[indices, classes].argsort(stable=True)[: self._get_round_size()]
        return rows[indices[order]], classes[order]

    def _create_arm(self, name: str, recipe: Recipe, max_gap: float, restarts: bool = True) -> Arm:
        run = partial(self._board.climb, name, self._effort.stretched(recipe))
        return self._allocator.create_arm(run, max_gap, restarts=restarts)

    def _run_attack(self, name: str, attack: Attack, rows: Tensor, classes: Tensor) -> Tensor:
        views = self._board.views
        return self._board.launch(name, attack, views.fast if attack.low_precision else views.precise, rows)

    def _select_classes(self) -> Tensor:
        """Return the likeliest wrong classes on the clean input, and a third as many again from under attack."""
        board, count = self._board, self._effort.rivals
        likeliest = board.clean_leads.topk(min(count, board.ways)).indices
        risen = board.leads.scatter(1, likeliest, -torch.inf).topk(min(count // 3, board.ways - likeliest.shape[1]))
        return torch.cat([likeliest, risen.indices], 1)
