"""Fit on some samples and score on the others: the job behind `feint.attack` with a fitted method."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from feint import io
from feint.attacks.fitted import Fitted, Latent
from feint.attacks.fitted.scope import Scope
from feint.core import budgets
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.progress import Progress, unheard
from feint.core.random import Random
from feint.core.result import Check
from feint.core.threat import Threat
from feint.evaluation.arguments import Location
from feint.evaluation.array_job import ArrayJob
from feint.evaluation.held_out import origins, split
from feint.evaluation.request import Request
from feint.evaluation.solver import Solver, Tuning
from feint.evaluation.workload import Workload, estimate_pass_count, estimate_workload
from feint.io.paths import at_home
from feint.io.targets import Target

FILE = "attack.safetensors"
_FITTING_SHARE = 0.9
_COPIES = "The decoder's copy of a sample keeps its answer"
_POOR_COPIES = "Those samples count as broken, though the decoder's errors did it, and may have changed their class."
_REACH = "The decoder's copy of a sample lies within the budget"
_FAR_COPIES = "The search may never have come within the budget, so that those samples stand says little. Raise it."


class Applier(Solver):
    """Applies a fitted method once to each sample, and puts the outcome through the final check."""

    def __init__(self, model: Model, threat: Threat, method: Fitted, x: Tensor, seed: int, tuning: Tuning | None):
        super().__init__(model, [threat], x, seed, tuning)
        self.method = method
        if not method.fitted or isinstance(method, Latent):
            method.check_model(self._views)

    def learn(self, data: Data, scope: Scope, progress: Progress) -> None:
        self.method.learn(self._views, data, scope, self._seed, progress)

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        method, threat, rows = self.method, self._threats[0], ledger.open().nonzero()[:, 0]
        checks = []
        for part in rows.split(self._views.exact.batch) if len(rows) else ():
            progress(method.name, int(part[0]) / len(keys))
            x, goal, own = ledger.wide[part], ledger.goal[part], keys[part.cpu().numpy()]
            candidates = method.candidates(x, Random(own, x.device))
            if not isinstance(method, Latent):
                ledger.submit_under(threat, part, candidates, method.name)
                ledger.forward[part] += 1
                continue
            found = method.find(self._views, threat, x, goal, own)
            ledger.charge(part, found)
            ledger.submit(part[found.gain > 0], found.x[found.gain > 0], method.name)
            ledger.fail(part[found.gain.isposinf()])
            lost = goal.met(self._views.exact.scores(candidates)) & ~ledger.open()[part]
            checks.append(Check(_COPIES, len(part), int(lost.sum()), _POOR_COPIES))
            if threat.eps is not None:
                far = (threat.size(candidates - x) > threat.eps) & ledger.open()[part]
                checks.append(Check(_REACH, len(part), int(far.sum()), _FAR_COPIES))
        return checks


@dataclass(kw_only=True)
class FittedJob(ArrayJob):
    """It fits before its first shard. In a folder it keeps what it fitted, and a resumed run takes that."""

    method: Fitted
    scope: Scope
    lessons: Data
    """The samples to fit on."""
    folder: Path | None

    def estimate_workload(self) -> Workload:
        """Only a latent attack searches. The others apply what they fitted in one pass."""
        access, flops = self.solver.estimate_pass_cost(self.head[0].numel())
        pass_count = estimate_pass_count(self.plan.settings, self.plan.threats, self.method, access)
        return estimate_workload(self.plan.settings, pass_count if isinstance(self.method, Latent) else 1, flops)

    def begin(self, progress: Progress) -> Progress:
        start = _FITTING_SHARE * (len(self.lessons) > 0)
        self.ready(lambda stage, share: progress(stage, start * share))
        return lambda stage, share: progress(stage, start + (1 - start) * share)

    def ready(self, progress: Progress = unheard) -> Fitted:
        """The method, fitted."""
        method, file = self.method, self.folder / FILE if self.folder and self.method.needs_samples else None
        if not method.fitted and file and file.exists():
            method.adopt(type(method).load(file))
        elif not method.fitted:
            assert isinstance(self.solver, Applier)
            self.solver.learn(self.lessons if method.needs_samples else self.data, self.scope, progress)
        if file and not file.exists():
            method.export(file.parent)
            method.save(file)
        return method


def fitted_job(request: Request, threat: Threat | None, given: Fitted | Location, target: Target | None) -> FittedJob:
    """`given` is a method, fitted or not, or the file of one. It is left as it is."""
    method = given if isinstance(given, Fitted) else Fitted.load(given)
    if threat is not None:
        threat, *others = budgets.ordered(threat)
        if others:
            raise InputError("A fitted attack takes one budget. Fit one for each.")
    if method.fitted and not method.minimal and (threat is None or threat.eps is None):
        threat = method.learned.scope.threat
    threat = method.check_threat(threat)
    job = request.attack(threat, method, target)
    if not isinstance(job, ArrayJob):
        raise InputError(f"{method.name} is fitted on arrays of one shape, such as images.")
    model, plan, seed = job.model, job.plan, job.plan.settings.seed
    # Not the plan's threat: a resumed run's grid would take other inputs beyond the budget.
    scope = Scope.of(model, job.data, threat, plan.settings.target)
    if method.fitted:
        method.learned.scope.admit(scope)
    else:
        method = replace(method)
    with model.borrowed(seed):
        method.check(scope)
    extra = None if request.fit_data is None else io.prepare(model, request.fit_data, device=model.device)[1]
    lessons, scored, note = split(method, job.data, extra, scope, seed)
    notes = [*plan.notes, *note, *_aim(method, scope), method.caveat]
    facts = {**(plan.settings.parameters or {}), **({} if request.out is None else origins(method, lessons))}
    plan = replace(
        plan,
        notes=notes,
        settings=replace(plan.settings, parameters=facts),
        subject=replace(plan.subject, sample_names=scored.names),
    )
    head = scored.read(scored.index[: len(job.head)])

    def solver(tuning: Tuning | None) -> Solver:
        return Applier(model, plan.threats[0], method, head, seed, tuning)

    folder = None if request.out is None else at_home(request.out).absolute()
    return FittedJob(
        plan=plan,
        started=job.started,
        model=model,
        data=scored,
        head=head,
        make_solver=solver,
        tuning=job.tuning,
        pictures=job.pictures,
        min_shard_count=job.min_shard_count,
        method=method,
        scope=scope,
        lessons=lessons,
        folder=folder,
    )


def _aim(method: Fitted, scope: Scope) -> list[str]:
    target = method.learned.scope.target if method.fitted else None
    if target is None or scope.target is not None:
        return []
    return [
        f"The attack was fitted towards class {target}. Any wrong answer counts here: give the target to count that."
    ]
