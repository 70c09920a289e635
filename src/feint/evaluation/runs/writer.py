"""Running a job into a folder, from the start or from where it stopped."""

import json
import logging
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import feint
from feint.core import atomic
from feint.core.claim import claimed
from feint.core.errors import InputError
from feint.core.limits import LimitReached, get_limits
from feint.core.progress import Progress
from feint.core.result import Examples, Result
from feint.evaluation.array_job import ArrayJob
from feint.evaluation.job import Job, Plan, Showcase, Solving
from feint.evaluation.runs.examples import ExampleFile
from feint.evaluation.runs.folder import MANIFEST, Folder
from feint.evaluation.runs.retry import retry_failed_samples
from feint.evaluation.spread.place import kind_of
from feint.io.leaderboard import has_leaderboard_examples, save_leaderboard_examples
from feint.io.paths import at_home

_EXPORTS = ("samples.csv", "report.html", "summary.json")
_LEADERBOARD_FILE = "robustbench.pt"


def store(
    job: Job, out: str | os.PathLike[str], progress: Progress, report: Callable[[Result], str], solving: Solving
) -> Result:
    """Solve the shards that `out` lacks, then write the files for people and programs that it lacks."""
    path = at_home(out).absolute()
    with claimed(path, MANIFEST, Folder.open):
        folder = _folder_for(job, path)
        completed = folder.list_completed()
        _solve(job, folder, progress, solving)
        for number, part in retry_failed_samples(job, folder, completed, progress):
            _remove_exports(path)
            folder.write(number, part)
        result = folder.result()
        exporter = None if result.cutoff else job.exporter(result, _iterate_examples(job, folder))
        if exporter is not None and not (path / exporter[0]).exists():
            _export_examples(path / exporter[0], exporter[1])
        renderers = (
            result.to_csv,
            lambda: report(result),
            lambda: json.dumps(result.to_dict(), indent=1, allow_nan=False) + "\n",
        )
        for name, export in zip(_EXPORTS, renderers, strict=True):
            if not (path / name).exists():
                atomic.write_text(path / name, export())
        if has_leaderboard_examples(result) and not (path / _LEADERBOARD_FILE).exists():
            save_leaderboard_examples(result, path / _LEADERBOARD_FILE)
    return result


def _export_examples(directory: Path, export: Callable[[Path], None]) -> None:
    draft = atomic.draft_of(directory)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        export(draft)
    except LimitReached as error:
        shutil.rmtree(draft)
        logging.getLogger("feint").warning(
            f"The run is complete, but {error.limit} ended it before {directory} was written. "
            "Repeat the command with a higher limit or none to write that."
        )
    else:
        draft.rename(directory)


def _remove_exports(path: Path) -> None:
    """Remove the files that describe the shards as they were before this call."""
    for name in (*_EXPORTS, _LEADERBOARD_FILE):
        (path / name).unlink(missing_ok=True)
    for name in ("images", "adversarial"):
        shutil.rmtree(path / name, ignore_errors=True)


def _iterate_examples(job: Job, folder: Folder) -> Iterator[Examples]:
    yield from folder.open_examples(job.layout).iterate_batches()


def _folder_for(job: Job, path: Path) -> Folder:
    """Open or create the run, and plan the job's shards."""
    fingerprints = job.fingerprints()
    if (path / MANIFEST).exists():
        folder = Folder.open(path)
        old, new = _identity(folder.plan, folder.fingerprints), _identity(job.plan, fingerprints)
        if changed := [name for name in new if old[name] != new[name]]:
            conflict = folder.describe_protocol_conflict() if job.plan.settings.protocol else None
            remedy = conflict or "Choose another folder."
            raise InputError(f"{path} holds a run that differs in: {', '.join(changed)}. {remedy}")
        job.tuning = folder.tuning
        _plan_resumption(job, folder)
        return folder
    job.plan_shards()
    folder = Folder(
        path,
        job.plan,
        fingerprints,
        versions={
            "feint": feint.__version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
        tuning=job.choices(),
        shards=len(job.layout.spans),
        dtype=str(job.head.dtype).removeprefix("torch.") if isinstance(job, ArrayJob) else "",
        directory=os.path.relpath(Path.cwd(), path.resolve()),
    )
    folder.create()
    folder.write_layout(job.layout)
    return folder


def _plan_resumption(job: Job, folder: Folder) -> None:
    stored = folder.read_layout(job.index) if folder.is_planned() else None
    completed = set[int]()
    if stored is not None:
        completed = set(filter(folder.open_examples(stored).has, folder.list_completed() & stored.spans.keys()))
        if len(completed) < len(stored.spans) and not folder.is_shuffled and get_limits().is_active:
            raise InputError(
                f"The run in {folder.path} has format {folder.format}, whose shards are not random subsets of the "
                "data. Resume it without timeout and max_queries, or choose another --out."
            )
    for number in folder.list_completed() - completed:
        folder.shard(number).unlink()  # a verdict is void without its example
    job.plan_shards(stored, completed)
    if job.layout is not stored:
        folder.write_layout(job.layout)


def _identity(plan: Plan, fingerprints: dict[str, str]) -> dict[str, Any]:
    """All that decides a result. Files count by their contents, so they may have moved, and devices by type."""
    device = kind_of(plan.settings.device)
    return {**asdict(plan.settings), **fingerprints, "weights": None, "device": device, "budget": plan.threats}


def _solve(job: Job, folder: Folder, progress: Progress, solving: Solving) -> None:
    layout, completed = job.layout, folder.list_completed()
    kept = folder.open_examples(layout)
    if isinstance(job, ArrayJob) and isinstance(kept, ExampleFile) and not kept.path.exists():
        kept.create((len(job.data), *job.data.as_given(job.head).shape[1:]))
    showcase, pending = Showcase(), []
    for number, span in layout.spans.items():
        if number in completed:
            job.record_accuracy(part := folder.read(number))
            showcase.thin(part, span.start)
        else:
            pending.append(number)
    for number, part, examples in job.solve_shards(pending, progress, solving):
        kept.write(number, examples)  # type: ignore[arg-type]
        del examples  # or two shards would be in memory while the next one is solved
        showcase.thin(part, layout.spans[number].start)
        _remove_exports(folder.path)
        folder.write(number, part)
    folder.write_cutoff(job.reached_limit)
