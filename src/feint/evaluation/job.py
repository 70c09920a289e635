"""A job that is ready to run, and the loop over its shards."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from feint.core.cost import Cost
from feint.core.failures import capture_last_exception
from feint.core.gallery import Exhibit, choose
from feint.core.hardware import release_freed_memory
from feint.core.kinds import kind_named
from feint.core.limits import LimitReached, get_limits
from feint.core.progress import Progress, report_completed_accuracy
from feint.core.result import Check, Cutoff, Examples, Result, Rows
from feint.core.settings import Settings, Subject
from feint.core.threat import Threat
from feint.evaluation.sharding import (
    MIN_MEMORY_ROWS,
    ShardLayout,
    compute_memory_size,
    compute_shard_size,
    split_evenly,
)
from feint.evaluation.solver import Tuning
from feint.evaluation.workload import Workload

if TYPE_CHECKING:
    from feint.evaluation.runs.spool import Spool

_SHARDS_PER_RELEASE = 16


def shards(samples: int, entries: int) -> list[slice]:
    """Equal spans in the data's order that fit in memory, for work that is neither stored nor limited."""
    count = max(1, min(-(-samples // compute_memory_size(entries, "cpu")), samples // MIN_MEMORY_ROWS))
    return [slice(span.start, span.stop) for span in split_evenly(range(samples), count)]


@dataclass
class Part:
    """What one shard adds to a result, apart from its examples."""

    rows: Rows
    cost: Cost
    seconds: float
    checks: list[Check]
    notes: list[str]
    gallery: list[Exhibit]
    parameters: dict[int, np.ndarray] = field(default_factory=dict)
    exception: str | None = None
    """The last one that the model raised, if some rows have the status `error`."""


Outcome = tuple[int, Part, Examples]
"""A shard's number, its part, and its examples."""
Solving = Callable[[Sequence[int], Progress], Iterator[Outcome]]
"""What gives the outcomes of the shards with these numbers, in any order."""


class Showcase:
    """Thins the galleries of parts that come in any order, with no effect on the result's."""

    def __init__(self) -> None:
        self._shown: list[Exhibit] = []
        self._starts: dict[int, int] = {}

    def thin(self, part: Part, start: int) -> None:
        """Drop the exhibits that earlier shards displace. `start` is that of the part's span in the layout."""
        earlier = [exhibit for exhibit in self._shown if self._starts[exhibit.row] < start]
        chosen = {exhibit.row for exhibit in choose(earlier + part.gallery)}
        part.gallery = [exhibit for exhibit in part.gallery if exhibit.row in chosen]
        self._starts |= {exhibit.row: start for exhibit in part.gallery}
        self._shown = choose(sorted(self._shown + part.gallery, key=lambda shown: (self._starts[shown.row], shown.row)))


@dataclass(frozen=True)
class Plan:
    """What is known of a result before the first shard."""

    threats: list[Threat]
    settings: Settings
    subject: Subject
    command: str
    notes: list[str]

    def result(self, parts: Iterable[Part], job_rows: np.ndarray, cutoff: Cutoff | None = None) -> Result:
        """Merge the parts into the data's order, holding no more than one gallery. `job_rows` are their rows."""
        rows, cost, seconds = [], Cost(), 0.0
        checks: dict[str, Check] = {}
        notes, gallery = list(self.notes), list[Exhibit]()
        exception = None
        for part in parts:
            rows.append(part.rows)
            exception = exception or part.exception
            cost = Cost(cost.forward + part.cost.forward, cost.backward + part.cost.backward)
            seconds += part.seconds
            notes = list(dict.fromkeys(notes + part.notes))
            gallery = choose(gallery + part.gallery)
            for check in part.checks:
                past = checks.get(check.name, replace(check, tried=0, doubts=0))
                checks[check.name] = replace(
                    check, tried=past.tried + int(check.tried), doubts=past.doubts + int(check.doubts)
                )
        sorted_rows = np.sort(job_rows)
        plan = self if cutoff is None else self._select_rows(sorted_rows.tolist())
        return Result(
            rows=Rows.join(rows).select(np.argsort(job_rows)),
            threats=self.threats,
            settings=plan.settings,
            subject=plan.subject,
            cost=cost,
            seconds=seconds,
            checks=list(checks.values()),
            notes=notes,
            gallery=[replace(exhibit, row=int(sorted_rows.searchsorted(exhibit.row))) for exhibit in gallery],
            command=self.command,
            cutoff=cutoff,
            exception=exception,
        )

    def _select_rows(self, rows: list[int]) -> Plan:
        """Return the plan with each per-sample list reduced to `rows`."""

        def select_values(values: Any) -> Any:
            return [values[row] for row in rows] if isinstance(values, list | tuple) else values

        details = self.subject.details
        if details and "index" in details:  # a table's row labels
            details = details | {"index": select_values(details["index"])}
        subject = replace(self.subject, sample_names=select_values(self.subject.sample_names), details=details)
        settings = replace(self.settings, target=select_values(self.settings.target))
        return replace(self, subject=subject, settings=settings)


def select_examples(examples: Examples | Callable[[], Examples], rows: np.ndarray) -> Examples:
    examples = examples() if callable(examples) else examples
    return examples[torch.from_numpy(rows)] if isinstance(examples, Tensor) else [examples[row] for row in rows]


@dataclass(kw_only=True)
class Job(ABC):
    """Work that is ready to run, in shards that never depend on the workers or the clock."""

    plan: Plan
    started: float
    """When the time began that no part has yet accounted for."""
    tuning: Tuning | None = None
    """The choices of the run that this one resumes, or of the driver."""
    min_shard_count: int = 1
    layout: ShardLayout = field(init=False)
    """Set by `plan_shards`."""
    reached_limit: str | None = field(default=None, init=False)
    """The limit that ended `solve_shards` early."""
    _charged: Cost = field(default_factory=Cost)
    _robust_count: float = 0
    _completed_count: int = 0

    @property
    @abstractmethod
    def index(self) -> np.ndarray:
        """Each row's position in the source data."""

    @property
    @abstractmethod
    def memory_size(self) -> int:
        """The most samples that a shard may hold in memory."""

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """All passes through the model so far."""

    @abstractmethod
    def estimate_workload(self) -> Workload: ...

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Digests of the `model` and the `data`."""

    @abstractmethod
    def exporter(self, result: Result, examples: Iterable[Examples]) -> tuple[str, Callable[[Path], None]] | None:
        """The name of a folder of the examples as people keep them, and what makes it from batches in data order."""

    @abstractmethod
    def _solve(self, rows: np.ndarray, progress: Progress) -> tuple[Part, Examples]:
        """One shard's part, without cost and time, and its examples in the layout that the user gave."""

    @abstractmethod
    def _keep(self, kept: Examples | Spool | None, rows: np.ndarray, found: Examples) -> Examples | Spool:
        """The examples of the shards that came before, in any order, with those of this one."""

    def solve_rows(self, rows: np.ndarray, progress: Progress) -> tuple[Part, Examples]:
        """As `_solve`, with the exception that caused the part's errors."""
        with capture_last_exception() as messages:
            part, examples = self._solve(rows, progress)
        if messages and (part.rows.status == "error").any():
            part.exception = messages[0]
        return part, examples

    def choices(self) -> Tuning:
        """How it chose to run the model, as JSON. The same choices give the same results."""
        return {}

    def begin(self, progress: Progress) -> Progress:
        """Do what comes before any shard, and return the listener for the rest."""
        return progress

    def plan_shards(self, stored: ShardLayout | None = None, completed: Collection[int] = ()) -> None:
        """Set `layout`. A `stored` one stays as it is, except that pending shards follow the limits of this call.

        Under a limit they start small again, so a call that repeats the limit makes progress.
        """
        limits = get_limits()
        if stored is not None and (len(completed) == len(stored.spans) or not (limits.is_active or stored.is_ramped)):
            self.layout = stored
            return
        layout = stored or ShardLayout.shuffle(self.index, self.plan.settings.seed)
        size = compute_shard_size(self.memory_size, self.estimate_workload(), limits)
        self.layout = layout.replan(completed, size, ramp=limits.is_active, min_count=self.min_shard_count)

    def charge(self, part: Part) -> Part:
        """Add this process's passes and time since the last part, which takes in those of setting up."""
        now, spent, past = time.perf_counter(), replace(self.cost), self._charged
        part.cost.add_completed(Cost(spent.forward - past.forward, spent.backward - past.backward))
        part.seconds, self.started, self._charged = now - self.started, now, spent
        return part

    def record_accuracy(self, part: Part) -> None:
        """Add a completed shard to the robust accuracy that the progress display shows."""
        if self.plan.threats[-1].eps is not None and kind_named(self.plan.subject.kind).classifies:
            self._robust_count += float(part.rows.robust[:, -1].sum())
            self._completed_count += len(part.rows)
            report_completed_accuracy(self._robust_count, self._completed_count)

    def outcomes(self, numbers: Sequence[int], progress: Progress) -> Iterator[Outcome]:
        """`Solving` in this process."""
        progress = self.begin(progress) if numbers else progress
        done_count = len(self.index) - self.layout.count_rows(numbers)

        def report_share(stage: str, share: float) -> None:
            progress(stage, (done_count + share * len(rows)) / len(self.index))

        for number in numbers:
            rows = self.layout.get_rows(number)
            report_share("Starting", 0)
            part, examples = self.solve_rows(rows, report_share)
            yield number, self.charge(part), examples
            del part, examples  # or two shards would be in memory while the next one is solved
            done_count += len(rows)

    def solve_shards(self, numbers: Sequence[int], progress: Progress, solving: Solving) -> Iterator[Outcome]:
        """Yield the outcomes of `solving` until a limit is reached. Raise LimitReached if `numbers[0]` is not done."""
        limits, has_progressed = get_limits(), False

        def check_and_report(stage: str, share: float) -> None:
            limits.check_timeout()  # proofs and exact searches make no passes through the model
            progress(stage, share)

        try:
            for outcome in solving(numbers, check_and_report):
                has_progressed |= outcome[0] == numbers[0]
                self.record_accuracy(outcome[1])
                yield outcome
                del outcome
        except LimitReached as error:
            if not has_progressed:
                raise
            self.reached_limit = error.limit

    def run(self, progress: Progress, keep_examples: bool, solving: Solving) -> Result:
        """Solve the shards, with no folder."""
        self.plan_shards()
        kept: Examples | Spool | None = None
        layout, parts, showcase = self.layout, dict[int, Part](), Showcase()
        for number, part, found in self.solve_shards(list(layout.spans), progress, solving):
            kept = self._keep(kept, layout.get_rows(number), found) if keep_examples else None
            showcase.thin(part, layout.spans[number].start)
            parts[number] = replace(part, parameters={})
            del part, found  # or two shards would be in memory while the next one is solved
            if len(parts) % _SHARDS_PER_RELEASE == 0:
                release_freed_memory()
        numbers = layout.find_prefix(parts)
        rows = layout.collect_rows(numbers)
        cutoff = Cutoff(self.reached_limit, len(self.index)) if self.reached_limit else None
        result = self.plan.result((parts[number] for number in numbers), rows, cutoff)
        if kept is None or cutoff is None:
            result.examples = kept
        elif callable(kept):
            result.examples = partial(select_examples, kept, np.sort(rows))
        else:
            result.examples = select_examples(kept, np.sort(rows))
        return result
