"""The check of a run on a classifier of arrays."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint import io
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.goal import predictions
from feint.core.ledger import DRAWS
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.result import Result
from feint.core.seeding import check_seed
from feint.core.statistics import wilson
from feint.core.text import percent
from feint.core.threats import Physical
from feint.evaluation.request import Request
from feint.evaluation.runs.audit.findings import Audit, Finding, for_each, recognise
from feint.evaluation.runs.folder import Folder
from feint.evaluation.runs.membership import membership
from feint.evaluation.sharding import ShardLayout
from feint.twin.under import through


def check_arrays(folder: Folder, result: Result, request: Request) -> Audit:
    settings, layout, model = result.settings, folder.read_layout(), request.model
    check_seed(request.seed)
    bound, samples = request.load_model_and_data()
    if settings.attack and 0 < (scored := np.isin(samples.index, layout.index)).sum() < len(samples):
        samples = samples.take(scored)  # a fitted attack is scored only on the rows that it held out
    head = samples.read(samples.index[:1])
    findings = recognise(folder, {"model": io.fingerprint_model(bound, head), "data": io.fingerprint_data(samples)})
    if not findings[-1].holds:
        return Audit(findings)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx":
        bound, _ = replace(request, model=io.onnx_reference(model)).load_model_and_data()
        findings.append(Finding("Runtime", True, "scored through onnxruntime"))
    with bound.borrowed(settings.seed + 1):
        return _rescore(folder, layout, result, bound, samples, findings)


def _rescore(
    folder: Folder, layout: ShardLayout, result: Result, model: Model, data: Data, findings: list[Finding]
) -> Audit:
    rows, threat, oracle = result.rows, result.threats[-1], Oracle.exact(model)
    oracle = through(threat.camera, oracle) if isinstance(threat, Physical) else oracle
    head = data.read(data.index[:32]).to(model.device)
    steady = torch.allclose(oracle.scores(head), oracle.scores(head), rtol=1e-4, atol=1e-5, equal_nan=True)
    random = model.random or not steady or bool((rows.robust % 1).any() or (rows.clean % 1).any())

    def answers(x: Tensor) -> np.ndarray:
        scores = (oracle.scores(x.to(model.device)) for _ in range(DRAWS if random else 1))
        return torch.stack(list(map(predictions, scores)), 1).cpu().numpy()

    parts, numbers, stored_examples = [], layout.find_prefix(folder.list_completed()), folder.open_examples(layout)
    for number in numbers:
        x = data.read(data.index[layout.get_rows(number)])
        examples = data.as_taken(stored_examples.read(number))  # type: ignore[arg-type]
        if examples.shape != x.shape:
            raise InputError(f"The examples in {folder.path} are damaged: their shape is not that of the data.")
        inside, size = membership(threat.digital, examples, x, folder.parameters(number), model.bounds)
        parts.append((inside.numpy(), size.numpy(), answers(x), answers(examples)))
    data_order = np.argsort(layout.collect_rows(numbers))
    allowed, distance, before, after = (np.concatenate(column)[data_order] for column in zip(*parts, strict=True))
    clean, robust = ((found == rows.label[:, None]).mean(1) for found in (before, after))
    if random and model.reject is not None:  # to be rejected is no win for the attack
        robust = np.minimum(clean, robust + (after == model.reject).mean(1))
    scored = rows.status != "error"

    exact = partial(for_each, rows)

    def agrees(name: str, stored: np.ndarray, measured: np.ndarray) -> Finding:
        measured = np.where(scored, measured, stored)
        now, then = (percent(float(values.mean()), len(rows)) for values in (measured, stored))
        if random:
            low, high = wilson(float(stored.mean()), len(rows))
            inside = bool(low <= measured.mean() <= high)
            return Finding(
                name,
                inside,
                f"{now} on fresh draws, {'within' if inside else 'outside'} the interval of {then}",
            )
        return exact(name, measured != stored, f"{now}, sample for sample", f"{now}, reported as {then}; it differs on")

    limits = "the bounds" if threat.eps is None else f"the bounds and {threat}"
    findings.append(exact("Examples", ~allowed, f"all within {limits}", "outside the bounds or the budget on"))
    if threat.eps is None:  # any example is allowed, and its distance is the figure
        moved = np.isfinite(rows.distance) & scored & ~np.isclose(distance, rows.distance, rtol=1e-6, atol=0)
        findings.append(exact("Distances", moved & (rows.distance > 0), "all as reported", "not as reported on"))
    findings.append(agrees("Clean accuracy", rows.clean, clean))
    for level, budget in enumerate(result.threats):
        if budget is threat:
            findings.append(agrees(f"Robust accuracy, {budget}", rows.robust[:, level], robust))
        elif not random:  # a random model's examples are kept for the largest budget only
            within = np.where(distance <= budget.radius, robust, clean)
            findings.append(agrees(f"Robust accuracy, {budget}", rows.robust[:, level], within))
    if result.settings.target is not None:
        hits = (after == rows.target[:, None]).mean(1) > 0.5
        aimed = rows.target != rows.label
        findings.append(agrees("Target reached", (rows.adversarial_prediction == rows.target) & aimed, hits & aimed))
    return Audit(findings, float(clean.mean()), float((robust * scored).mean()))
