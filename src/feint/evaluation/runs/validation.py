"""Validation of what a stored run's files hold. Each function raises a ValueError that names the field."""

from collections.abc import Sequence
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np
import torch

from feint.core.kinds import ARRAYS
from feint.core.result import STATUSES, Rows
from feint.evaluation.job import Plan
from feint.evaluation.sharding import ShardLayout

_MAX_SHARD_COUNT = 1 << 31


def validate_fields(record: Any, names: Sequence[str] | None = None) -> None:
    """Check the JSON values in a dataclass against its annotations: all of them, or those in `names`."""
    for field in fields(record):
        if names is None or field.name in names:
            _require(_has_type(getattr(record, field.name), field.type), field.name)


def validate_manifest(plan: Plan, fingerprints: dict[str, str], shard_count: int, dtype: str, tuning: Any) -> None:
    settings = plan.settings
    validate_fields(settings)
    validate_fields(plan.subject)
    validate_fields(plan, ("command", "notes"))
    _require(len(plan.threats) > 0, "threats")
    _require(len(settings.bounds) == 2 and settings.bounds[0] < settings.bounds[1], "bounds")
    _require({"model", "data"} <= fingerprints.keys(), "fingerprints")
    _require(1 <= shard_count <= _MAX_SHARD_COUNT, "shards")
    _require(plan.subject.kind != ARRAYS or isinstance(vars(torch).get(dtype), torch.dtype), "dtype")
    _require(_is_tuning(tuning), "tuning")


def validate_layout(layout: ShardLayout) -> None:
    row_count, spans = len(layout.index), list(layout.spans.values())
    _require(layout.index.ndim == 1 and layout.index.dtype.kind in "iu", "index")
    is_permutation = np.array_equal(np.sort(layout.permutation), np.arange(row_count))
    _require(is_permutation and layout.permutation.dtype.kind in "iu", "permutation")
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    _require(all(spans) and [0, *stops] == [*starts, row_count], "spans")


def validate_rows(rows: Rows, plan: Plan, index: np.ndarray) -> None:
    """Check the joined shards against the manifest, and against the source positions that the layout gives them."""
    _require(np.array_equal(rows.index, index), "index")
    _require(all(len(column) == len(index) for column in vars(rows).values()), "rows")
    _require(rows.robust.shape == (len(index), len(plan.threats)), "threats")
    _require(bool(np.isin(rows.status, STATUSES).all()), "status")
    _require(plan.subject.sample_names is None or len(plan.subject.sample_names) >= len(index), "sample_names")


def _is_tuning(tuning: Any) -> bool:
    batch_size = tuning.get("batch", 1)
    is_valid = isinstance(batch_size, int) and batch_size >= 1
    return is_valid and all(_is_tuning(value) for value in tuning.values() if isinstance(value, dict))


def _has_type(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, member) for member in arguments)
    if origin in (list, Sequence):
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    return annotation is Any or isinstance(value, int | float if annotation is float else annotation)


def _require(condition: bool, name: str) -> None:
    if not condition:
        raise ValueError(f"invalid {name}")
