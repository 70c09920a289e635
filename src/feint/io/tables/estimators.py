"""Asking a model about rows of a table, in the form that it was trained on."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from feint.core.errors import InputError, brief
from feint.core.failures import record_exception
from feint.core.model import Cost, Model
from feint.core.oracle import Oracle
from feint.core.process_lock import lock_process_state
from feint.core.seeding import seeded
from feint.io.extras import require
from feint.io.fingerprint import fingerprint
from feint.io.source import TEXT_THREATS
from feint.io.tables.dtypes import build_frame, round_to_dtypes
from feint.io.tables.stored import tree_arrays
from feint.io.tables.table import Table, listing

_TRIAL_ROWS = 64
_COMPARED_ROWS = 2000
_SCORES = ("decision_function", "predict_proba")


def estimator_in(model: Any) -> Any:
    """The fitted classifier in the style of scikit-learn that `model` is or wraps, if any."""
    if isinstance(model, Model):
        plain = model.mean is None and model.std is None and model.reject is None
        model = getattr(model.net, "__self__", None) if plain and model._numpy else None
    return model if callable(getattr(model, "predict", None)) and hasattr(model, "classes_") else None


def encoded_categories(step: Any, columns: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
    """The input columns that go straight into an encoder of categories, with those that it knows."""
    if len(known := getattr(step, "categories_", ())) == len(columns):
        for column, values in zip(columns, known, strict=True):
            yield column, [value for value in np.asarray(values).tolist() if value is not None and value == value]
    elif hasattr(step, "steps"):
        first = next((part for _, part in step.steps if type(part).__name__ != "SimpleImputer"), None)
        yield from encoded_categories(first, columns)
    elif hasattr(step, "_transformer_to_input_indices"):
        for name, part, _ in step.transformers_:
            yield from encoded_categories(part, [columns[at] for at in step._transformer_to_input_indices[name]])
    elif (inner := getattr(step, "_preprocessor", getattr(step, "best_estimator_", None))) is not None:
        yield from encoded_categories(inner, columns)


def _takes_strings(step: Any) -> bool:
    """Whether it starts with a vectoriser. Given a table, that would read the columns' names and raise nothing."""
    if hasattr(step, "steps"):
        return _takes_strings(step.steps[0][1])
    if hasattr(step, "transformer_list"):
        return any(_takes_strings(part) for _, part in step.transformer_list)
    return _takes_strings(step.best_estimator_) if hasattr(step, "best_estimator_") else hasattr(step, "build_analyzer")


def _call_quietly(method: Callable[[Any], Any], inputs: Any) -> np.ndarray:
    with lock_process_state(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
        return np.asarray(method(inputs))


def _has_uniform_dtype(table: Table) -> bool:
    return all(dtype == table.values.dtype for dtype in table.dtypes.values())


def _select_compared_rows(table: Table) -> slice:
    return slice(None, None, math.ceil(len(table.values) / _COMPARED_ROWS))


def _predict_original_frame(predict: Callable[[Any], Any], table: Table) -> np.ndarray | None:
    """The predictions on the user's own DataFrame, or None if there is none or `predict` does not accept it."""
    if table.frame is None:
        return None
    try:
        frame = table.frame.iloc[_select_compared_rows(table)].set_axis(table.headings or table.names, axis=1)
        return _call_quietly(predict, frame)
    except Exception:  # it may take arrays only
        return None


def _check_rebuilt_frame(predict: Callable[[Any], Any], table: Table, expected: np.ndarray) -> None:
    """Refuse unless `predict` returns `expected` on the frame that the search builds from the same rows."""
    try:
        actual = _call_quietly(predict, build_frame(table, table.values[_select_compared_rows(table)]))
        if np.allclose(actual, expected, 1e-5, 1e-6, True) if actual.dtype.kind == "f" else (actual == expected).all():
            return
        cause = "gives other predictions"
    except Exception as error:
        cause = f"fails ({brief(error)})"
    changed = [table.names[column] for column, dtype in enumerate(table.frame.dtypes) if dtype != table.dtypes[column]]
    if changed:
        raise InputError(
            f"The model {cause} once the dtype of {listing(changed)} holds the values that the threat allows. "
            "List those columns in integer= or frozen= of feint.Features, or fit the model on floats."
        )
    raise InputError(
        f"The model {cause} on a copy of the rows of {table.origin}. It must be deterministic, "
        "and must depend neither on the DataFrame's index nor on integers above 2**53."
    )


def _predict_rows(predict: Callable[[Any], Any], table: Table, rows: np.ndarray) -> np.ndarray:
    return _call_quietly(predict, build_frame(table, round_to_dtypes(table, rows)))


class Estimator:
    """Its `predict` has the last word. Rows may have any leading axes, and where it fails its answer is NaN."""

    def __init__(self, estimator: Any, table: Table, cost: Cost) -> None:
        if _takes_strings(estimator):
            raise InputError(f"The model reads text, and not rows of features. For its budget, {TEXT_THREATS}.")
        self.estimator, self.cost, self.device = estimator, cost, torch.device("cpu")
        self.classes = np.asarray(estimator.classes_)
        self._table = table
        self._takes_frame = hasattr(estimator, "feature_names_in_") or bool(table.texts)
        if self._takes_frame:
            require("pandas", "tables")
        trial = table.values[:: -(-len(table.values) // _TRIAL_ROWS)]
        with self.borrowed(0):
            expected = _predict_original_frame(estimator.predict, table)
            # Frames are slower, and scikit-learn's own classes convert them unless they were fitted on one.
            converts_frames = type(estimator).__module__.startswith("sklearn.") and not hasattr(estimator, "steps")
            self._takes_frame |= expected is not None and not (converts_frames and _has_uniform_dtype(table))
            answers = self.answers(trial)
            if expected is not None and np.isnan(answers).all():
                _check_rebuilt_frame(estimator.predict, table, expected)
            if np.isnan(answers).all():
                try:
                    self._predict(trial)
                except Exception as error:
                    cause = f"The model fails on {table.origin} ({brief(error)})."
                    raise InputError(f"{cause} Check that it has the columns that it was trained on.") from error
            trial, answers = trial[~np.isnan(answers)], answers[~np.isnan(answers)]
            self.random = not np.array_equal(answers, self.answers(trial))
            if expected is not None and not self.random:
                _check_rebuilt_frame(estimator.predict, table, expected)
            self._method = next((name for name in _SCORES if self._gives(name, trial)), None)
            self.agrees = np.array_equal(self.scores(trial).argmax(1), answers)
            """Whether the highest score is its answer. A tuned threshold, for one, makes it otherwise."""

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return seeded(seed=seed)

    def answers(self, rows: np.ndarray) -> np.ndarray:
        """Positions in `classes`."""
        return self._guarded(self._predict, rows, 1)[..., 0]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return self._guarded(lambda part: self._scores(self._method, part), rows, len(self.classes))

    def fingerprint(self, rows: np.ndarray) -> str:
        with self.borrowed(0):
            return fingerprint((self.estimator, tree_arrays(self.estimator), self.classes.tolist(), self.answers(rows)))

    def _call(self, method: str, rows: np.ndarray) -> np.ndarray:
        self.cost.forward += len(rows)
        given = build_frame(self._table, rows) if self._takes_frame else rows.copy()
        return _call_quietly(getattr(self.estimator, method), given)

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        same = self._call("predict", rows).reshape(len(rows), 1) == self.classes
        return np.where(same.any(1), same.argmax(1), np.nan)

    def _scores(self, method: str | None, rows: np.ndarray) -> np.ndarray:
        if method is None:
            answers = self._predict(rows)[:, None]
            return (answers == np.arange(len(self.classes))) + 0 * answers
        scores = self._call(method, rows).astype(float)
        if method == "predict_proba":
            # Log-odds do not saturate.
            return np.log(scores.clip(1e-300))
        return np.c_[np.zeros(len(rows)), scores] if scores.ndim == 1 else scores

    def _gives(self, method: str, rows: np.ndarray) -> bool:
        try:
            return self._scores(method, rows).shape == (len(rows), len(self.classes))
        except Exception:  # an estimator may have the method, and yet no scores
            return False

    def _guarded(self, ask: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, width: int) -> np.ndarray:
        flat, shape = rows.reshape(-1, rows.shape[-1]), (*rows.shape[:-1], width)
        try:
            return ask(flat).reshape(shape)
        except Exception as error:  # the failure is kept to the rows that cause it
            if len(flat) <= 1:
                record_exception(error)
                return np.full(shape, np.nan)
        return np.concatenate([self._guarded(ask, half, width) for half in np.array_split(flat, 2)]).reshape(shape)


class Network:
    """The same for a module, or any function of a batch."""

    agrees = True

    def __init__(self, loaded: Model, table: Table, classes: int, device: str | torch.device | None) -> None:
        self._net = loaded.net
        takes_frame = loaded._numpy and loaded.mean is None and loaded.std is None
        if takes_frame and (expected := _predict_original_frame(loaded.net, table)) is not None:
            # A booster reads a category by its code in the frame's dtype, which an array does not have.
            _check_rebuilt_frame(loaded.net, table, expected)
            loaded = copy.copy(loaded)
            loaded.net = partial(_predict_rows, self._net, table)
        elif table.texts:
            name = table.names[min(table.texts)]
            raise InputError(f"The column {name!r} holds text, which this model cannot take. Encode it, or drop it.")
        self.loaded, trial = loaded, torch.from_numpy(table.values[:_TRIAL_ROWS])
        try:
            self.model = loaded.bind(trial, classes, device)
        except InputError:
            # A function shows no weights to take a type from.
            self.model = loaded.bind(trial.float(), classes, device)
        self.model.cost = self.cost = Cost()
        self.classes, self.device = np.arange(self.model.classes), self.model.device
        with self.borrowed(0):
            first, second = (self.scores(trial.numpy()) for _ in range(2))
        self.random = self.model.random or not np.allclose(first, second, 1e-4, 1e-5, equal_nan=True)

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.model.borrowed(seed)

    def answers(self, rows: np.ndarray) -> np.ndarray:
        scores = self.scores(rows)
        return np.where(np.isfinite(scores.max(-1)), scores.argmax(-1), np.nan)

    def scores(self, rows: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(rows.reshape(-1, rows.shape[-1])).to(self.device)
        return Oracle.exact(self.model).scores(x).cpu().double().numpy().reshape(*rows.shape[:-1], -1)

    def fingerprint(self, rows: np.ndarray) -> str:
        with self.borrowed(0):
            return fingerprint((self._net, self.loaded.mean, self.loaded.std, self.answers(rows)))
