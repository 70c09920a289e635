"""The task for tables."""

import os
import re
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from feint.attacks import FITTED
from feint.attacks.tables.methods import TableAttack
from feint.attacks.transfer import TransferAttack
from feint.core.kinds import KindThreat
from feint.core.model import Model
from feint.core.threats.features import METRICS, Features
from feint.evaluation.tasks.base import Order, Task
from feint.io import load_model
from feint.io.models.hubs import HUBS
from feint.io.paths import at_home
from feint.io.readers import open_data
from feint.io.tables.estimators import estimator_in
from feint.io.tables.sheet import holds_features, is_sheet
from feint.io.tables.table import is_frame


def open_task(order: Order) -> Task | None:
    threat, model = order.threats[0], order.model
    if not (isinstance(threat, Features) or isinstance(order.attack, TableAttack)):
        if isinstance(threat, KindThreat) or order.text or _spec(model).partition(":")[0] in HUBS:
            return None
        if not _is_table(order):
            if not _may_be_estimator(model) or not (is_sheet(order.data) or _suits_arrays(order)):
                return None
            model = _load(order)
            if estimator_in(model) is None:
                return None
    from feint.evaluation.tasks.tables.opening import opened  # with SciPy, which other jobs should not wait for

    return opened(order, _load(order) if model is order.model else model)


def _load(order: Order) -> Model:
    options = {name: getattr(order, name) for name in ("weights", "output_key", "bounds", "mean", "std", "device")}
    return load_model(order.model, **options)


def _spec(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ""


def _inputs(data: Any) -> Any:
    return data[0] if isinstance(data, tuple | list) and len(data) == 2 else data


def _is_table(order: Order) -> bool:
    """Whether the data can be nothing else."""
    if is_sheet(order.data):
        return holds_features(at_home(order.data))
    return is_frame(_inputs(order.data)) and not (hasattr(order.model, "tokenizer") or isinstance(order.model, tuple))


def _may_be_estimator(model: Any) -> bool:
    """Only a Python file that speaks of estimators is worth running to find out."""
    if not (spec := _spec(model)):
        return estimator_in(model) is not None
    file = at_home(spec.rpartition(":")[0])
    if file.suffix == ".py" and file.is_file():
        return bool(re.search(rb"sklearn|skops|joblib|xgboost|lightgbm", file.read_bytes()))
    return spec.lower().endswith(".skops")


def _runs_on_tables(order: Order) -> bool:
    attack = order.attack
    return not (isinstance(attack, (TransferAttack, *FITTED.values())) or (attack is not None and attack.past_success))


def _suits_arrays(order: Order) -> bool:
    """Whether it is rows of numbers under a plain ball. With other threats, they are arrays like any.

    So they are for an attack on arrays if the user gave `bounds`, or a `Model` for an attack that needs its bounds.
    """
    threat, data = order.threats[0], _inputs(order.data)
    if threat.norm not in METRICS or threat.levels is not None:
        return False
    streams = isinstance(getattr(data, "dataset", data), IterableDataset)
    if _spec(data).lower().endswith((".npz", ".npy")) or (isinstance(data, Dataset | DataLoader) and not streams):
        source = next(iter(open_data(data, None)))
        if source.count == 0 or source.read(np.arange(1)).ndim != 2:
            return False
    elif not (getattr(data, "ndim", 0) == 2 or (isinstance(data, list) and np.ndim(data[:1]) == 2)):
        return False
    if order.attack is None:
        return True
    return order.bounds is None and (_runs_on_tables(order) or not isinstance(order.model, Model))
