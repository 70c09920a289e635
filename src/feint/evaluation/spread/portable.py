"""A job as a worker gets it: once without its data, and then with what each shard would have read."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.transfer.substitute import Learned, Substitute
from feint.core.data import Data
from feint.core.errors import InputError, brief
from feint.core.model import Cost, Model
from feint.core.once import Trials, trials, without_trials
from feint.core.progress import Progress
from feint.core.result import Examples
from feint.evaluation.array_job import ArrayJob
from feint.evaluation.job import Job, Part
from feint.evaluation.spread.packing import pack_with_code
from feint.evaluation.tasks.job import TaskJob
from feint.evaluation.transfer_sources import Sources

KEY = "job"
_PROBES, _AGREEMENT = 2, 0.05
_SWITCHES = (
    "cuda.matmul.allow_tf32",
    "cudnn.allow_tf32",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.enabled",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
"""Those of `torch.backends` that change what a model computes."""
_UNLIKE = (
    "Some workers could not run the model as the run had chosen to, as where their hardware lacks bfloat16. "
    "Their results are sound, but a repeat on other machines may differ on close calls."
)


@dataclass
class Parcel:
    job: Job
    switches: dict[str, Any]
    dtype: torch.dtype
    deterministic: bool
    answers: Tensor | None = None
    """The driver's scores on the first samples, unless they vary."""
    notes: list[str] = field(default_factory=list)
    opened: bool = False

    def open(self) -> None:
        self.opened = True
        for name, value in self.switches.items():
            if _switches().get(name) != value:
                owner, _, switch = name.rpartition(".")
                setattr(operator.attrgetter(owner)(torch.backends), switch, value)
        torch.set_default_dtype(self.dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=True)
        trials(self.job.cost).clear()
        if isinstance(self.job, ArrayJob):
            self._check_model(self.job)
            made = self.job.solver.tuning
            self.notes += [_UNLIKE] * any(made.get(name) != chosen for name, chosen in self.job.choices().items())

    def _check_model(self, job: ArrayJob) -> None:
        """A copy that has left something behind is another model, and its figures would be void."""
        if self.answers is None:
            return
        remedy = "Let it import at the top of its file, and read no file or outside state when it is called."
        try:
            scores = _scores(job, 0)
        except Exception as error:
            raise InputError(f"The model works here but fails on a worker ({brief(error)}).\n{remedy}") from error
        if not _alike(scores, self.answers, _AGREEMENT):
            raise InputError(f"The model gives other answers on a worker than here.\n{remedy}")


@dataclass(frozen=True)
class Taught(Substitute):
    """A substitute that the driver has learned, so that the model is asked once for all workers."""

    net: Any = None

    def learn(self, model: Model, data: Data, seed: int, progress: Progress) -> Learned:
        return self.net


def pack_job(job: Job, lift: bool, progress: Progress) -> bytes:
    """With `lift`, the driver has no GPU and the workers do."""
    parcel = Parcel(job, _switches(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled())
    if not isinstance(job, ArrayJob):
        return pack_with_code(parcel)
    head, data = job.head.clone(), replace(job.data, read=_absent, names=None, device=None)
    parcel.job = ArrayJob(
        plan=job.plan,
        started=0,
        tuning=job.choices(),
        model=job.model,
        data=data,
        head=head,
        make_solver=job.make_solver,
        attack=job.attack,
    )
    parcel.job.start_pool, parcel.job.checked_index = job.start_pool, job.checked_index
    swaps: list[tuple[Any, Any]] = [(job.head, head)]  # it may be a view, which would bring all the data along
    if job.sources is not None:
        swaps.append((job.sources, _without_data(job.sources, job, data, progress)))
    with suppress(Exception):  # the job deals with samples that the model fails on
        scores = _scores(job, 0)
        parcel.answers = scores if _alike(_scores(job, 1), scores, 1e-4) else None
    return pack_with_code(parcel, swaps, lift)


def supplies(job: Job, rows: np.ndarray) -> Any:
    """All that a shard takes from the user's files."""
    if isinstance(job, TaskJob):
        return [x.clone() for x in job.task.read(rows)]
    assert isinstance(job, ArrayJob)
    x = job.data.read(index := job.data.index[rows]).clone()
    return x, None if job.attack is None else job.attack.starts(index, x)


def solve(rows: np.ndarray, given: Any, held: dict[str, Any], progress: Progress) -> tuple[Part, Examples, Trials]:
    """On a worker. The part's cost leaves out the trials, which come apart: all that this worker has made."""
    parcel: Parcel = held[KEY]
    if not parcel.opened:
        parcel.open()
    _supply(job := parcel.job, rows, given)
    before = without_trials(job.cost)
    part, examples = job.solve_rows(rows, progress)
    after = without_trials(job.cost)
    part.cost = Cost(after.forward - before.forward, after.backward - before.backward)
    part.notes += parcel.notes
    # A view would bring all that it is a view of along.
    return part, examples if isinstance(examples, Tensor) else [x.clone() for x in examples], trials(job.cost)


def _supply(job: Job, rows: np.ndarray, given: Any) -> None:
    if isinstance(job, TaskJob):
        task, here = job.task, dict(zip(rows.tolist(), given, strict=True))

        def read(rows: np.ndarray) -> list[Tensor]:
            places = np.asarray(rows).tolist()
            return [here[row] for row in places] if here.keys() >= set(places) else type(task).read(task, rows)

        vars(task)["read"] = read
        return
    assert isinstance(job, ArrayJob)
    job.data = replace(job.data, read=partial(_constant, given[0]))
    if job.attack is not None:
        vars(job.attack)["starts"] = partial(_constant, given[1])


def _without_data(sources: Sources, job: ArrayJob, data: Data, progress: Progress) -> Sources:
    seed = job.plan.settings.seed
    entries = list(sources.entries)
    for at, entry in enumerate(entries):
        if isinstance(entry, Substitute):
            entries[at] = Taught(net=entry.learn(job.model, sources.data, seed + at, progress))
    labelled: Callable[[], Any] = partial(_constant, tuple(map(Tensor.clone, sources.labelled())) if entries else None)
    return replace(sources, entries=entries, data=data, labelled=labelled)


def _scores(job: ArrayJob, seed: int) -> Tensor:
    """Passes that are no part of the job's cost."""
    model, spent = job.model, job.cost.forward
    try:
        with model.borrowed(seed), torch.no_grad():
            return model(job.head[:_PROBES].to(model.device)).cpu().double().nan_to_num(0, 0, 0)
    finally:
        job.cost.forward = spent


def _alike(scores: Tensor, others: Tensor, share: float) -> bool:
    return bool((scores - others).abs().max() <= share * (others.max() - others.min()))


def _switches() -> dict[str, Any]:
    found = {}
    for name in _SWITCHES:
        with suppress(RuntimeError, AttributeError):  # the older ones refuse once a newer one is set
            found[name] = operator.attrgetter(name)(torch.backends)
    return found


def _constant(value: Any, *arguments: Any) -> Any:
    return value


def _absent(positions: np.ndarray) -> Tensor:
    raise RuntimeError("A worker has no data but its shard's.")
