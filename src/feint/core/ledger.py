"""The final check, and the record of what has passed it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.core.goal import Goal, predictions
from feint.core.oracle import Oracle
from feint.core.precision import to_widest_float, widened
from feint.core.result import Rows
from feint.core.rows import choose, piecewise
from feint.core.run import Found
from feint.core.threat import Threat
from feint.core.threats import Transformation

DRAWS = 100
"""How many fresh draws score each input of a random model."""
_TRIAL_DRAWS = 40


class Ledger:
    """The verdicts on one shard. No search can enter an example except through `submit` or `submit_under`.

    For a random model a verdict is a rate, and every example that lowers it is kept.
    """

    def __init__(
        self,
        exact: Oracle,
        threats: Sequence[Threat],
        x: Tensor,
        labels: np.ndarray | None,
        targets: np.ndarray | None = None,
        *,
        random: bool = False,
    ) -> None:
        self.x, self.threats, self.random = x, threats, random
        self.exact, self._bounds = exact, exact.model.bounds
        self.wide = widened(x)
        """The inputs in a type that is fine enough to search in."""
        answers, self.scores = self._answers(x, DRAWS)
        self.prediction = answers.mode(1).values
        own, reject = self.prediction.clamp_min(0), exact.model.reject
        if reject is not None:
            own = own.where(own != reject, Goal.against(self.scores, reject).classes)
        self.labels = own if labels is None else torch.tensor(labels, device=x.device)
        classes = self.labels if targets is None else self.labels.new_tensor(targets)
        self.goal = Goal(classes, targets is not None, reject=reject)
        self._futile = (self.goal.classes == self.labels) & self.goal.targeted
        self.error = (answers < 0).any(1)
        self.clean = to_widest_float(answers == self.labels[:, None]).mean(1) * ~self.error
        self._lost = (self.clean == 0) & (targets is None)
        """Rows with no right answer to take away. Where the model rejects them, the goal is not met even so."""

        self.adversarial = x.clone()
        self.answer = self.prediction.clone()
        self.held = self._held(answers, slice(None))[:, None].repeat(1, len(threats))
        """For each budget, the share of draws on which the attack's goal is not met."""
        self.distance = torch.full_like(self.clean, torch.inf)
        self.margin = -to_widest_float(self.goal.gain(self.scores))
        self.method = np.full(len(x), "", dtype=object)
        self.proved = torch.zeros_like(self.held, dtype=torch.bool)
        """For each budget, whether there is a proof that no example exists."""
        self.radius = torch.full_like(self.clean, -torch.inf)
        """With no budget, the distance within which it is proved that no example exists."""
        self.attacked = torch.full_like(self.clean, torch.nan)
        """`distance` as it was before any proof looked for a nearer example."""
        self.change = self.method.copy()
        self.parameters: dict[int, np.ndarray] = {}
        """As `Shard.parameters`."""
        self.forward = torch.zeros_like(self.labels)
        self.backward = torch.zeros_like(self.labels)
        self._frail = torch.zeros_like(self.error)
        """Rows whose example is so near the boundary that another batch size could undo it."""
        self._examples: dict[int, Tensor] = {}

    def open(self, level: int = -1) -> Tensor:
        """A mask of the rows where an attack can still gain, at one of the budgets."""
        return ((self.held[:, level] > 0) | self._frail) & ~(
            self.error | self._futile | self._lost | self.proved[:, level]
        )

    def yielded(self, level: int) -> Tensor:
        """A mask of the rows where an attack has gained anything, at one of the budgets."""
        return self.held[:, level] < self.clean

    def examples(self, level: int) -> Tensor:
        """On a random model, each row's best input at one of the budgets."""
        return self._examples.get(level, self.x)

    def fail(self, rows: Tensor, level: int = -1) -> None:
        """The model failed during the search of these rows. Unless they are broken, they are errors."""
        self.error[rows[self.held[rows, level] > 0]] = True

    def nearest_rivals(self) -> Tensor:
        """For each row, the nearest sample whose prediction meets its goal; its own input if there is none."""
        x = self.wide
        fits = self.goal.won(self.prediction)
        distances = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill_(~fits | self.error, torch.inf)
        nearest, rival = distances.min(1)
        return choose(nearest.isfinite(), x[rival], x)

    def classes(self, rows: Tensor | slice = slice(None)) -> tuple[np.ndarray, np.ndarray | None]:
        """The labels and targets with which another ledger sets the same goal."""
        return _numpy(self.labels[rows]), _numpy(self.goal.classes[rows]) if self.goal.targeted else None

    def charge(self, rows: Tensor, found: Found) -> None:
        """Count a search's passes. Rows may repeat."""
        self.forward.index_add_(0, rows, found.forward)
        self.backward.index_add_(0, rows, found.backward)

    def submit(self, rows: Tensor, x: Tensor, method: str, level: int = -1) -> None:
        """Check candidates for distinct rows on the user's own model, and keep those that pass."""
        if len(rows) == 0:
            return
        threat, origin, bounds = self.threats[level], self.x.index_select(0, rows), self._bounds
        x = piecewise(lambda x, origin: threat.settle(x.nan_to_num(), origin, bounds), x, origin)
        self._check(rows, x, piecewise(partial(threat.distance, bounds=bounds), x, origin), method)

    def submit_under(self, member: Threat, rows: Tensor, candidates: Tensor, method: str) -> None:
        """As `submit`, for one member of the only threat. A transformation's candidates are its parameters."""
        if len(rows) == 0:
            return
        (threat,), origin, candidates = self.threats, self.x[rows], candidates.nan_to_num()
        if isinstance(member, Transformation):
            x, size = member.render(origin, candidates, self._bounds), member.extent(origin, candidates, self._bounds)
        else:
            x = member.settle(candidates, origin, self._bounds)
            size = member.distance(x, origin, self._bounds)
        better = self._check(rows, x, size if member is threat else size / member.radius, method)
        kept, candidates = _numpy(rows[better]), candidates[better].cpu()
        for table in self.parameters.values():
            table[kept] = np.nan
        if isinstance(member, Transformation):
            number, values = threat.members.index(member), candidates.numpy()
            if number not in self.parameters:
                self.parameters[number] = np.full((len(self.x), values.shape[1]), np.nan, values.dtype)
            self.parameters[number][kept] = values
            self.change[kept] = [member.describe(row) for row in candidates]
        else:
            self.change[kept] = [f"{member.norm} {value:.4g}" for value in size[better].tolist()]

    def _check(self, rows: Tensor, x: Tensor, distance: Tensor, method: str) -> Tensor:
        """Score allowed inputs, and return a mask of those that became their row's example."""
        answers, scores = self._answers(x, _TRIAL_DRAWS)
        failed, gain = (answers < 0).any(1), to_widest_float(self.goal[rows].gain(scores))
        self.error[rows[failed]] = True
        held = self._held(answers, rows)
        budgets = distance.new_tensor([threat.radius for threat in self.threats])
        gains = (held[:, None] < self.held[rows]) & (distance[:, None] <= budgets) & ~failed[:, None]
        self.held[rows] = held[:, None].where(gains, self.held[rows])
        if self.random:
            for at in gains.any(0).nonzero()[:, 0].tolist():
                self._examples.setdefault(at, self.x.clone())[rows[gains[:, at]]] = x[gains[:, at]]
            better = gains[:, -1]
        else:
            frail = gain < self.exact.tolerance
            better = (held == 0) & ~failed & ((distance < self.distance[rows]) | self._frail[rows] & ~frail)
            self._frail[rows[better]] = frail[better]
        kept = rows[better]
        self.adversarial.index_copy_(0, kept, x if len(kept) == len(x) else x[better])
        self.distance[kept] = distance[better]
        self.answer[kept] = answers.mode(1).values[better]
        self.method[kept.cpu().numpy()] = method
        self.margin[rows] = self.margin[rows].fmin(-gain)
        return better

    def certify(self, rows: Tensor, method: str, level: int = -1) -> None:
        """Record a proof that these rows keep their label within one of the budgets, and so within smaller ones."""
        self.method[_numpy(rows[~self.proved[rows, -1] & (self.held[rows, -1] > 0)])] = method
        self.proved[rows, : level % len(self.threats) + 1] = True

    def close(self, index: np.ndarray) -> Rows:
        """The verdicts as columns."""
        both = (self.proved & (self.held * self.clean[:, None] < 1)).any(1)
        both |= (self.distance <= self.radius) & self.distance.isfinite()
        if (both := both & ~self.error).any():
            raise contradiction(index[_numpy(both)][0])
        proved = self.proved & ~self.error[:, None]
        budgets = np.array([threat.radius for threat in self.threats])
        radius = _numpy(self.radius.masked_fill(self.error, -torch.inf))
        # A sample that is wrong when clean may still hold against an attack that aims at one class.
        robust = self._rescore() if self.random else self.held * self.clean[:, None]
        robust[self._futile], self.held[self._futile] = self.clean[self._futile, None], 1
        right, broken = self.clean > 0.5, self.held[:, -1] <= 0.5
        robust[self.error] = 0
        status = np.select(
            [_numpy(self.error), _numpy(~right), _numpy(broken), _numpy(proved[:, -1])],
            ["error", "misclassified", "broken", "certified"],
            "unbroken",
        )
        needless = self.prediction == self.goal.classes if self.goal.targeted else ~right
        distance = self.distance.where(broken, torch.inf).masked_fill(needless & ~self.error & ~self._futile, 0)
        return Rows(
            index=index,
            label=_numpy(self.labels),
            target=_numpy(self.goal.classes) if self.goal.targeted else np.full(len(index), -1),
            prediction=_numpy(self.prediction),
            adversarial_prediction=_numpy(self.answer),
            status=status,
            clean=_numpy(self.clean),
            robust=_numpy(robust),
            distance=_numpy(distance),
            margin=_numpy(self.margin.where(~broken, self.margin.clamp_max(0)).where(~self.error, torch.nan)),
            method=self.method.astype(str),
            forward=_numpy(self.forward),
            backward=_numpy(self.backward),
            proved=np.where(_numpy(proved), budgets, -np.inf).max(1).clip(radius),
            change=self.change.astype(str),
            attacked=_numpy(self.attacked),
        )

    def _rescore(self) -> Tensor:
        """A random model's accuracy on the examples at each budget, on draws that had no part in choosing them."""
        right = torch.empty_like(self.held)
        for level in range(len(self.threats)):
            answers, _ = self._answers(self.examples(level), DRAWS)
            self.error |= (answers < 0).any(1)
            self.held[:, level] = self._held(answers, slice(None))
            right[:, level] = to_widest_float(answers == self.labels[:, None]).mean(1)
            if self.goal.reject is not None:  # to be rejected is no win for the attack
                right[:, level] += to_widest_float(answers == self.goal.reject).mean(1)
                right[:, level].clamp_(max=self.clean)
        self.answer = answers.mode(1).values
        # Chance must not make the curve rise; where it would, the smaller budget takes the last word.
        self.held = self.held.cummin(1).values
        return right.cummin(1).values

    def _answers(self, x: Tensor, draws: int) -> tuple[Tensor, Tensor]:
        """The predictions, shaped (rows, draws) with -1 for a failure, and the mean scores."""
        draws = draws if self.random else 1
        answers, total = [], None
        for _ in range(draws):
            scores = self.exact.scores(x)
            answers.append(predictions(scores))
            total = scores if total is None else total + scores
        assert total is not None
        return torch.stack(answers, 1), total / draws

    def _held(self, answers: Tensor, rows: Tensor | slice) -> Tensor:
        return to_widest_float(~self.goal[rows].won(answers)).mean(1)


def contradiction(row: int) -> RuntimeError:
    return RuntimeError(
        f"Row {row} is both certified and broken, so this model's certificates are void. "
        "Either the model does something that cannot be traced, or this is a bug in feint: please report it."
    )


def _numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
