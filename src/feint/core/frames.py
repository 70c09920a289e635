"""Rows of a table as pandas holds them, and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def as_frame(rows: np.ndarray, names: Sequence[Any], texts: dict[int, list[Any]], dtypes: Mapping[int, Any]) -> Any:
    """Rows of numbers and codes as a DataFrame. `dtypes` has the pandas dtype of a column, by its index."""
    import pandas

    converted = {*texts, *(column for column, dtype in dtypes.items() if dtype != rows.dtype)}
    if not converted:
        return pandas.DataFrame(rows, columns=list(names))
    columns = dict(enumerate(rows.T))
    for column in converted:
        values, dtype = columns[column], dtypes.get(column)
        if column in texts:
            values = np.array(texts[column], object)[values.astype(int)]
        elif isinstance(dtype, pandas.CategoricalDtype):
            values = pandas.array(values, dtype.categories.dtype)
        elif getattr(dtype, "kind", "f") in "biu":
            values = values.round()
        columns[column] = pandas.Series(values, dtype=dtype)
    return pandas.DataFrame(columns).set_axis(list(names), axis=1)


def dtype_to_record(dtype: Any) -> Any:
    """A pandas dtype as JSON values. Categories that are not numbers become strings."""
    if dtype.name != "category":
        return str(dtype)
    categories = [value if isinstance(value, int | float) else str(value) for value in dtype.categories.tolist()]
    return {"categories": categories, "ordered": bool(dtype.ordered)}


def dtype_from_record(record: Any) -> Any:
    import pandas

    if isinstance(record, str):
        return pandas.api.types.pandas_dtype(record)
    return pandas.CategoricalDtype(record["categories"], record["ordered"])


def changes(
    old: np.ndarray, new: np.ndarray, names: Sequence[str], texts: dict[int, list[Any]]
) -> list[tuple[str, str, str]]:
    """For each column in which two rows differ, its name and both values, with the digits that tell them apart."""

    def shown(at: int) -> list[str]:
        if at in texts:
            return [str(texts[at][int(row[at])]) for row in (old, new)]
        spellings = ([f"{row[at]:.{digits}g}" for row in (old, new)] for digits in (6, 9, 17))
        return next(pair for pair in spellings if pair[0] != pair[1])

    return [(names[at], before, after) for at in np.flatnonzero(old != new).tolist() for before, after in [shown(at)]]
