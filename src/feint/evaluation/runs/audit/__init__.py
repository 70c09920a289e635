"""Scoring a stored run's examples again, with no attack code."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from feint.core.errors import InputError
from feint.core.kinds import ARRAYS
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.evaluation.request import Location, Request
from feint.evaluation.runs.audit.arrays import check_arrays
from feint.evaluation.runs.audit.exports import check_exports
from feint.evaluation.runs.audit.findings import Audit
from feint.evaluation.runs.audit.sources import resolve_path, resolve_stored_spec
from feint.evaluation.runs.audit.tasks import check_task
from feint.evaluation.runs.folder import Folder
from feint.io.card import Size
from feint.io.paths import spec_of
from feint.proofs.arithmetic import use_ieee_arithmetic


@lock_process_state()
def check(
    run: Location,
    model: Any = None,
    data: Any = None,
    *,
    weights: Location | None = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    defenses: Sequence[Location] | None = None,
    trust_code: bool = False,
    device: str | torch.device | None = None,
) -> Audit:
    """Test that a stored run's examples are allowed, and give its figures on the model and in its exports.

    Each argument that is left out is the run's own. If that is code, such as `file.py:name`, it is refused unless
    `trust_code` is set. ONNX models go through onnxruntime.
    """
    folder = Folder.open(run)
    result, settings = folder.result(), folder.plan.settings
    if settings.smoothing:
        raise InputError("A run of smoothing has no examples to score again. To test it, repeat it with another seed.")
    if model is None:
        model = resolve_stored_spec(folder, settings.model, "model", trust_code)
    if weights is None and settings.weights is not None and _is_stored_model(folder, model):
        weights = resolve_path(folder, settings.weights)
    if defenses is None:
        defenses = [resolve_stored_spec(folder, spec, "defense", trust_code) for spec in settings.defenses or ()]
    is_array_run = result.subject.kind == ARRAYS
    bounds: Any = settings.bounds if is_array_run else (settings.given or {}).get("bounds")
    request = Request(
        model=model,
        data=resolve_stored_spec(folder, settings.data, "data", trust_code) if data is None else data,
        weights=weights,
        weights_key=settings.weights_key if weights_key is None and weights is not None else weights_key,
        output_key=settings.output_key if output_key is None else output_key,
        resize=_parse_size(settings.resize) if resize is None else resize,
        crop=_parse_size(settings.crop) if crop is None else crop,
        bounds=tuple(bounds) if isinstance(bounds, list) else bounds,
        mean=settings.mean,
        std=settings.std,
        device=device,
        limit=settings.limit,
        seed=settings.seed,
        out=None,
        defenses=defenses,
        label=settings.label,
        text=settings.text,
    )
    exports = check_exports(folder, result)
    with use_ieee_arithmetic() if settings.arithmetic else nullcontext():
        audit = (check_arrays if is_array_run else check_task)(folder, result, request)
    return replace(audit, findings=[exports, *audit.findings])


def _is_stored_model(folder: Folder, model: Any) -> bool:
    given, stored = spec_of(model), folder.plan.settings.model
    if given is None or stored is None:
        return False
    return given == stored or os.path.realpath(given) == os.path.realpath(resolve_path(folder, stored))


def _parse_size(size: Any) -> int | Size | None:
    return tuple(size) if isinstance(size, list) else size
