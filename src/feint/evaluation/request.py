"""From what a user asked for to a job, with every refusal before the long work."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from feint import io
from feint.attacks.transfer import TransferAttack
from feint.core import budgets
from feint.core.attack import Attack
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.kinds import KindThreat
from feint.core.model import Model
from feint.core.seeding import check_seed
from feint.core.threat import Threat
from feint.core.union import Union
from feint.evaluation.arguments import Arguments, Location, Numbers, listed, plain
from feint.evaluation.array_job import ArrayJob
from feint.evaluation.composite.solvers import attacker_for, evaluator_for
from feint.evaluation.evaluator import PROTOCOL
from feint.evaluation.job import Job, Plan, Tuning
from feint.evaluation.prover import Prover, graph_for, with_proofs
from feint.evaluation.search.efforts import EFFORTS
from feint.evaluation.smoother import Smoother, abstention, stretch
from feint.evaluation.solver import ShardSolver, Solver
from feint.evaluation.suite import SUITES, Suite
from feint.evaluation.tasks import Order, Task, task_for
from feint.evaluation.tasks.job import TaskJob
from feint.evaluation.transfer import TransferSolver
from feint.evaluation.transfer_sources import Sources
from feint.io import targets
from feint.io.models.weights import attach_key
from feint.io.prepare import check_limit
from feint.io.source import TEXT_THREATS
from feint.io.values import check_grid
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.proofs.smoothing import Smoothing

__all__ = ["Location", "Numbers", "Request"]

_STUDIED_ROWS = 32
_PNG_NOTE = (
    "The figures are for adversarial.npy. The PNG files in images/ hold 8-bit examples within the same budget, and "
    "images/labels.csv has the status of each."
)


@dataclass(frozen=True)
class Request(Arguments):
    """Makes the jobs."""

    def evaluation(
        self,
        threat: Threat | Sequence[Threat],
        effort: str,
        target: targets.Target | None,
        suite: str | None,
        proof: str | None = None,
        prove: float | None = None,
        real_arithmetic: bool = False,
    ) -> Job:
        started, threats = time.perf_counter(), budgets.ordered(threat)
        if effort not in EFFORTS:
            raise InputError(f"The effort is one of {', '.join(EFFORTS)}, not {effort!r}.")
        if suite is not None:
            _check_suite(suite, threats, effort, target)
        if (task := self.task(threats, None, effort, target)) is not None:
            self._refuse_for(
                task, suite=suite, prove=prove, certify=proof and not task.proves, real_arithmetic=real_arithmetic
            )
            return self._task_job(task, threats, None, started, effort=effort, protocol=PROTOCOL, proof=proof)
        with use_ieee_arithmetic() if proof or prove else nullcontext():
            model, data, head = self._prepare(threats)
        settings, aims = self._settings(model, data, target)
        settings = replace(settings, suite=suite) if suite else replace(settings, effort=effort, protocol=PROTOCOL)
        settings = with_proofs(settings, threats, proof, prove)
        graph, notes = graph_for(model, head, threats, settings, real_arithmetic=real_arithmetic)
        traced_on = model.device.type
        settings = replace(settings, arithmetic=None if graph is None else graph.arithmetic)

        def solver(tuning: Tuning | None) -> Solver:
            if suite is not None:
                return Suite(model, threats[0], suite, head, settings.seed, tuning)
            own = graph
            if model.device.type != traced_on:  # a worker has moved the model to its GPU
                own, _ = graph_for(model, head, threats, settings, real_arithmetic=real_arithmetic)
            if own is not None:
                return Prover(model, threats, settings, head, own, tuning)
            return evaluator_for(threats)(model, threats, effort, head, settings.seed, tuning)

        line = self._command(threats, None, aims, settings)
        plan = Plan(threats, settings, self._subject(model, data), line, [*data.notes, *notes])
        return self._array_job(plan, started, model, data, head, solver)

    def smoothing(self, threat: Threat | Sequence[Threat], smoothing: Smoothing) -> Job:
        started, threats = time.perf_counter(), budgets.ordered(threat)
        model, data, head = self._prepare(threats)
        smoothing.check_reach(stretch(threats[-1], head[0].numel()) * (threats[-1].eps or 0))
        asked = {name: plain(value) for name, value in asdict(smoothing).items()}
        settings = replace(self._settings(model, data, None)[0], proof="smoothing", smoothing=asked)
        subject = replace(self._subject(model, data), reject=abstention(model))

        def solver(tuning: Tuning | None) -> ShardSolver:
            return Smoother(model, threats, smoothing, head, settings.seed, tuning)

        plan = Plan(threats, settings, subject, self._command(threats, None, None, settings), list(data.notes))
        return self._array_job(plan, started, model, data, head, solver)

    def attack(self, threat: Threat, attack: Any, target: targets.Target | None, surrogates: Any = ()) -> Job:
        started, threats = time.perf_counter(), budgets.ordered(threat)
        if len(threats) > 1:
            raise InputError("An attack takes one budget. For a curve over several, use evaluate.")
        if isinstance(threats[0].digital, Union):
            raise InputError("An attack takes one norm or threat. For the worst case over several, use evaluate.")
        if not isinstance(attack, Attack):
            raise InputError(f"An attack looks like feint.attacks.PGD(steps=40), not {attack!r:.60}.")
        parameters = {f.name: plain(getattr(attack, f.name)) for f in fields(attack)}
        if (task := self.task(threats, attack, "standard", target)) is not None:
            self._refuse_for(task, surrogates=surrogates)
            return self._task_job(task, threats, attack, started, attack=attack.name, parameters=parameters)
        model, data, head = self._prepare(threats, allow_one_class=True)
        settings, aims = self._settings(model, data, target)
        settings = replace(settings, attack=attack.name, parameters=parameters)
        sources = Sources.of(surrogates, model, data, head)
        if sources.entries:
            digest = None if self.out is None else sources.fingerprint()
            settings = replace(settings, surrogates=sources.names, surrogate_fingerprint=digest)
        threat, notes, pictures = threats[0], list(data.notes), False
        if self.out is not None:
            from feint.io import png  # with Pillow, which a job in memory should not wait for

            obstacle = png.obstacle(data, threat, model.bounds)
            if pictures := obstacle is None:
                threat = replace(threat, levels=png.LEVELS) if _is_stored_on_grid(self.out) else threat
                notes += [_PNG_NOTE] if threat.levels is None else []
            else:
                notes.append(f"The examples are in adversarial.npy, and not in PNG files: {obstacle}.")

        def solver(tuning: Tuning | None) -> Solver:
            if sources.entries or isinstance(attack, TransferAttack):
                return TransferSolver(model, threat, attack, sources, settings.seed, tuning)
            return attacker_for(threat)(model, threat, attack, head, settings.seed, tuning)

        line = self._command([threat], attack, aims, settings, sources.specs)
        plan = Plan([threat], settings, self._subject(model, data), line, notes)
        job = self._array_job(plan, started, model, data, head, solver)
        return replace(job, pictures=pictures, attack=attack, sources=sources)

    def task(self, threats: Sequence[Threat], attack: Attack | None, effort: str, target: Any) -> Task | None:
        """The model and its data, loaded, unless it is a classifier of arrays."""
        check_seed(self.seed)
        check_limit(self.limit)
        shared = {f.name: getattr(self, f.name) for f in fields(Order) if f.name in vars(self)}
        shared["weights"] = attach_key(self.weights, self.weights_key)
        with torch.inference_mode(False):
            return task_for(
                Order(threats=threats, attack=attack, effort=effort, target=target, name=self._name, **shared)
            )

    def _refuse_for(self, task: Task, **given: object) -> None:
        given |= {"defenses": self.defenses, "resize": self.resize is not None, "crop": self.crop is not None}
        if names := [name for name, value in given.items() if value]:
            raise InputError(f"There is no {names[0]} for {task.subject.kind}: only classifiers of arrays have that.")

    def _array_job(
        self,
        plan: Plan,
        started: float,
        model: Model,
        data: Data,
        head: Tensor,
        solver: Callable[[Tuning | None], ShardSolver],
    ) -> ArrayJob:
        job = ArrayJob(plan=plan, started=started, model=model, data=data, head=head, make_solver=solver)
        if self.place.lifted:
            self._need_gpu_unless(bool(model.tensors()), "A function")
            job.tuning = {}  # choices for this machine's processor would not suit the workers, who each make the same
        return replace(job, min_shard_count=self.shards or 1)

    def _need_gpu_unless(self, movable: bool, what: str) -> None:
        if self.place.lifted and not movable:
            raise InputError(
                f"{what} can go to the cluster's GPUs only from a machine that has one. Run feint there, or use cpu."
            )

    def _task_job(self, task: Task, threats: list[Threat], method: Attack | None, started: float, /, **job: Any) -> Job:
        self._need_gpu_unless(False, f"A job on {task.subject.kind}")
        job |= {"target": task.target, "given": {"bounds": listed(self.bounds), "target": task.given_target}}
        settings = replace(self._shared(task.bounds, self.mean, self.std, task.device), **job)
        line = self._command(threats, method, task.given_target, settings)
        subject = replace(task.subject, output=task.describe_output(), preprocessing=task.describe_preprocessing())
        plan = Plan(threats, settings, subject, line, list(task.notes))
        return TaskJob(plan=plan, started=started, task=task, attack=method, min_shard_count=self.shards or 1)

    def _prepare(self, threats: Sequence[Threat], allow_one_class: bool = False) -> tuple[Model, Data, Tensor]:
        check_seed(self.seed)
        if self.text and not isinstance(threats[0], KindThreat):
            raise InputError(f"A column of text needs a threat on text: {TEXT_THREATS}.")
        if isinstance(threats[0], KindThreat) or self.label:
            what = f"{threats[0].norm} is a threat" if isinstance(threats[0], KindThreat) else "Columns are named"
            raise InputError(f"{what} for another kind of model or data, and not for a classifier of arrays.")
        model, data = self.load_model_and_data()
        head = data.read(data.index[:_STUDIED_ROWS])
        budgets.check(threats, head.shape[1:], model.bounds)
        check_grid(data, threats[-1], model.bounds)
        # Training and studies bind a model once, and run many jobs on it.
        if not (isinstance(self.model, Model) and self.model.classes):
            io.check_plausibility(model, data, allow_one_class=allow_one_class)
        return model, data, head


def _is_stored_on_grid(out: Location) -> bool:
    """Whether `out` holds an attack of formats 1 to 3, which searched on the 8-bit grid and must resume there."""
    from feint.evaluation.runs.folder import Folder

    try:
        stored = Folder.open(out)
    except InputError:  # there is no run, or the writer will refuse it
        return False
    return not stored.is_shuffled and stored.plan.threats[0].levels is not None


def _check_suite(suite: str, threats: Sequence[Threat], effort: str, target: targets.Target | None) -> None:
    if suite not in SUITES:
        raise InputError(f"The suite is one of {', '.join(SUITES)}, not {suite!r}.")
    if len(threats) > 1 or threats[0].eps is None or threats[0].norm not in ("Linf", "L2", "L1"):
        raise InputError("A suite takes one budget in Linf, L2 or L1. Leave the suite out for anything else.")
    if effort != "standard" or target is not None:
        raise InputError("A suite is a fixed, untargeted protocol. Leave out the effort and the target, or the suite.")
