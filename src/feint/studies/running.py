"""From what a user asked for to findings, with every refusal before the long work."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from feint import io
from feint.core import budgets
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.seeding import check_seed
from feint.core.text import counted
from feint.core.threat import Bounds
from feint.defenses import binding
from feint.evaluation.request import Location, Numbers
from feint.io.fingerprint import fingerprint
from feint.io.paths import at_home
from feint.report.findings import Findings, claimed_for
from feint.studies import digits
from feint.studies.base import Study
from feint.studies.bench import Bench
from feint.studies.choosing import by_name
from feint.studies.specimen import Specimen

_HEAD_ROWS = 32


@lock_process_state()
def study(
    study: Study | str,
    model: Any = None,
    data: Any = None,
    *,
    others: Sequence[Any] | Mapping[str, Any] = (),
    seed: int = 0,
    out: Location | None = None,
    device: str | torch.device | None = None,
    limit: int | None = None,
    weights: Location | None = None,
    bounds: Bounds | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    defenses: Sequence[Location] = (),
    progress: bool | Progress = False,
) -> Findings:
    """Run one study, such as `feint.studies.Noise(feint.Linf(0.1))`, or by its name with its defaults.

    With no `model` and `data`, it runs on the bundled digits. `others` are models to compare with, as a list or by
    name; `weights`, `mean`, `std` and `defenses` are for `model` alone. With no `limit`, each study takes a random
    sample of its own size. `out` is a folder for the tables, the plot and the report. The other arguments are those
    of `evaluate`.
    """
    study = by_name(study)() if isinstance(study, str) else study
    rivals = _named(others)
    _check(study, model, data, rivals, seed, limit)
    with listening(progress) as listener, torch.inference_mode(False):
        name = _name(model)
        if model is None:
            study, (name, model), data, companions = digits.cast(study, bool(rivals), listener)
            rivals = rivals or companions
        loaded = io.load_model(model, weights=weights, bounds=bounds, mean=mean, std=std, device=device)
        most = study.samples if limit is None else int(limit)
        bound, samples = binding.prepare(
            loaded, binding.named(defenses), data, None if study.selective else most, seed, device
        )
        names = _distinct([name, *(name for name, _ in rivals)])
        main = Specimen(names[0], bound, samples.read(samples.index[:_HEAD_ROWS]), seed)
        budgets.check([study.threat], main.head.shape[1:], bound.bounds)
        peers = [main.peer(name, spec) for name, (_, spec) in zip(names[1:], rivals, strict=True)]
        bench = Bench([main, *peers], samples, most, seed, listener, [], budgets.warnings(study.threat, bound.bounds))
        settings: dict[str, Any] = {"study": repr(study), "models": names, "limit": most, "seed": int(seed)}
        if out is not None:
            models = [io.fingerprint_model(specimen.model, main.head[:1]) for specimen in bench.specimens]
            some = samples.take(np.arange(len(samples)) < most)
            settings["fingerprint"] = fingerprint([*models, len(samples), io.fingerprint_data(some)])
        with nullcontext() if out is None else claimed_for(at_home(out), settings):
            findings = _completed(study.run(bench), study, bench, settings, limit is None)
            if out is not None:
                findings.write(at_home(out))
        listener("Done", 1.0)
    return findings


def _check(study: Any, model: Any, data: Any, rivals: list[tuple[str, Any]], seed: Any, limit: Any) -> None:
    if not isinstance(study, Study):
        raise InputError(f"A study looks like feint.studies.Noise(), or is a name such as 'noise', not {study!r:.60}.")
    if (model is None) != (data is None):
        raise InputError("Give both a model and its data, or neither for the bundled digits.")
    if rivals and not study.comparative:
        raise InputError(f"The {study.name} study takes one model. Leave out the others.")
    check_seed(seed)
    if limit is not None and not (isinstance(limit, Integral) and int(limit) >= 1):
        raise InputError(f"The limit must be a whole number from 1 up, not {limit!r}.")


def _completed(findings: Findings, study: Study, bench: Bench, settings: dict[str, Any], unasked: bool) -> Findings:
    clean, count = float(bench.clean().mean()), len(bench.data)
    notes = [*bench.data.notes, *bench.notes]
    if unasked and count >= bench.limit:
        notes.append(f"The study takes {bench.limit:,} samples at random. --limit changes that.")
    return replace(
        findings,
        title=f"{bench.main.name}: {study.title}, {counted(count, 'sample')}",
        samples=count,
        clean_accuracy=clean,
        warnings=list(dict.fromkeys(bench.warnings)),
        notes=list(dict.fromkeys(notes)),
        failed=bench.failed,
        settings=settings,
    )


def _named(others: Any) -> list[tuple[str, Any]]:
    if isinstance(others, Mapping):
        return [(str(name), spec) for name, spec in others.items()]
    return [(_name(spec), spec) for spec in (others if isinstance(others, list | tuple) else [others])]


def _name(spec: Any) -> str:
    net = spec.net if isinstance(spec, Model) else spec
    if isinstance(net, str | os.PathLike):
        return PurePath(net).name or os.fspath(net)
    return getattr(net, "__name__", type(net).__name__)


def _distinct(names: list[str]) -> list[str]:
    """Names to head columns with: as short as they can be, and each its own."""
    short = [name.rpartition(".py:")[2] for name in names]
    names = short if len(set(short)) == len(names) > 1 else names
    return [f"{name} ({at + 1})" if names.count(name) > 1 else name for at, name in enumerate(names)]
