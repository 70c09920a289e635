"""The dtypes in which a model gets the columns of a table."""

from dataclasses import replace
from typing import Any

import numpy as np

from feint.core.frames import as_frame
from feint.io.extras import require
from feint.io.tables.table import Table


def find_float_dtypes(table: Table) -> list[np.dtype]:
    """For each column, the floating-point type that holds its perturbed values.

    A float column of a DataFrame keeps its type. An integer column takes the frame's common type, so that converting
    it leaves an estimator's arithmetic unchanged.
    """
    dtypes = _get_numeric_dtypes(table)
    if table.form != "frame":
        return [table.values.dtype] * len(table.names)
    is_single = dtypes and np.result_type(*set(dtypes.values())) == np.float32
    result = [table.values.dtype] * len(table.names)
    for column, dtype in dtypes.items():
        result[column] = dtype if dtype.kind == "f" else np.dtype(np.float32 if is_single else np.float64)
    return result


def find_coarsest_dtype(table: Table) -> np.dtype:
    """The least precise floating-point type to which NumPy may promote a column, for bounds on rounding errors."""
    dtypes = {np.promote_types(dtype, np.float32) for dtype in _get_numeric_dtypes(table).values()}
    return min(dtypes | {table.values.dtype}, key=lambda dtype: dtype.itemsize)


def find_integer_ranges(table: Table) -> dict[int, tuple[int, int]]:
    """The values that the dtype of each integer column of a DataFrame can hold, exactly in float64 too."""
    dtypes = _get_numeric_dtypes(table) if table.form == "frame" else {}
    limits = {column: np.iinfo(dtype) for column, dtype in dtypes.items() if dtype.kind in "iu"}
    return {column: (max(info.min, -(2**53)), min(info.max, 2**53)) for column, info in limits.items()}


def resolve_dtypes(table: Table, is_fractional: np.ndarray) -> Table:
    """`table` with the dtypes for the model: the user's own, wherever they can hold every allowed value.

    An integer column that `is_fractional` under the threat becomes a float column. Categories that only the model
    knows are appended, which leaves the codes of the others unchanged.
    """
    if table.form != "frame":
        return replace(table, dtypes={column: np.dtype(bool) for column in table.types})
    pandas = require("pandas", "tables")
    dtypes, float_dtypes = dict(table.dtypes), find_float_dtypes(table)
    for column, dtype in table.dtypes.items():
        if dtype.name == "category":
            options = table.texts.get(column) or table.choices.get(column, [])
            existing = set(dtype.categories)
            if added := [value for value in dict.fromkeys(options) if value not in existing]:
                dtypes[column] = pandas.CategoricalDtype([*dtype.categories, *added], dtype.ordered)
        elif dtype.kind in "iu" and is_fractional[column]:
            dtypes[column] = float_dtypes[column]
    return replace(table, dtypes=dtypes)


def build_frame(table: Table, rows: np.ndarray) -> Any:
    return as_frame(rows, table.headings or table.names, table.texts, table.dtypes)


def round_to_dtypes(table: Table, rows: np.ndarray) -> np.ndarray:
    """The nearest rows that `build_frame` can represent, for probes that know nothing of the columns."""
    rows = rows.copy()
    ranges = {column: (0, len(words) - 1) for column, words in table.texts.items()}
    for column, (minimum, maximum) in (ranges | find_integer_ranges(table)).items():
        rows[:, column] = rows[:, column].round().clip(minimum, maximum)
    for column, choices in table.choices.items():
        options = np.unique(choices)
        rows[:, column] = options[np.searchsorted((options[1:] + options[:-1]) / 2, rows[:, column])]
    return rows


def _get_numeric_dtypes(table: Table) -> dict[int, np.dtype]:
    dtypes = {column: getattr(dtype, "numpy_dtype", dtype) for column, dtype in table.dtypes.items()}
    return {column: dtype for column, dtype in dtypes.items() if isinstance(dtype, np.dtype) and dtype.kind in "biuf"}
