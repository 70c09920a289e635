"""Rows of features with their labels, from a DataFrame, arrays or a CSV file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.errors import InputError
from feint.core.text import counted
from feint.io.paths import at_home
from feint.io.readers import open_data
from feint.io.readers.delimited import normalize_name
from feint.io.readers.table import LABEL_NAMES
from feint.io.source import as_array
from feint.io.tables.sheet import is_sheet, read_sheet

LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Expected:
    """What the model says of its inputs."""

    names: Sequence[str] | None = None
    width: int | None = None
    classes: Sequence[Any] | None = None


@dataclass(frozen=True)
class Table:
    names: list[str]
    values: np.ndarray
    """Shaped (rows, columns), in float64 unless all came in float32."""
    labels: np.ndarray | None
    """As the user wrote them."""
    form: str
    """How it came: as an `array`, a `tensor`, a `frame` or a `file`."""
    origin: str = "the data"
    label: str = "label"
    texts: dict[int, list[Any]] = field(default_factory=dict)
    """For the columns that are not numbers, what each code stands for."""
    choices: dict[int, list[float]] = field(default_factory=dict)
    """The values of the columns of numbers that are categories by their type."""
    types: dict[int, str] = field(default_factory=dict)
    """`bool` or `category`, for the columns that pandas holds so."""
    dtypes: dict[int, Any] = field(default_factory=dict)
    """The dtype of each column as the user gave it. A CSV file has none."""
    frame: Any = None
    """The feature columns of the user's DataFrame."""
    carried: dict[str, np.ndarray] = field(default_factory=dict)
    """The columns that the model does not take."""
    index: list[Any] | None = None
    """A DataFrame's own."""
    headings: list[Any] | None = None
    """Likewise, where they are numbers."""
    notes: list[str] = field(default_factory=list)

    def knowing(self, categories: Mapping[int, Sequence[Any]]) -> Table:
        """With the categories that the model knows for some columns, which the data may lack."""
        texts, choices = dict(self.texts), dict(self.choices)
        for column, known in categories.items():
            if column in texts:
                texts[column] = list(dict.fromkeys([*texts[column], *known]))
            elif not any(isinstance(value, str) for value in known):
                choices[column] = [*choices.get(column, ()), *map(float, known)]
        return replace(self, texts=texts, choices=choices)


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def load_table(data: Any, label: str | None, expected: Expected) -> Table:
    if is_sheet(data):
        sheet = read_sheet(at_home(data))
        table = Table([], np.empty(0), None, "file", os.fspath(data))
        return _gathered(table, sheet.columns, label, expected, sheet.has_header, sheet.column)
    pair = isinstance(data, tuple | list) and len(data) == 2 and np.ndim(data[0]) == 2
    x, y = data if pair else (data, None)
    if not (pair or is_frame(x) or isinstance(x, np.ndarray | Tensor)):
        x, y = _arrays(data)
    if label is not None and (y is not None or not is_frame(x)):
        raise InputError(f"The label column {label!r} is for one table that holds it. Leave that out, or give a table.")
    form = "frame" if is_frame(x) else "tensor" if isinstance(x, Tensor) else "array"
    table = Table([], np.empty(0), None if y is None else _labels(y, len(x)), form)
    table = replace(table, label=name) if isinstance(name := getattr(y, "name", None), str) else table
    if form == "frame":
        return _from_frame(table, x, label, expected)
    x = x.detach().cpu().numpy() if form == "tensor" and x.element_size() > 2 else as_array(x)
    if x.ndim != 2:
        raise InputError(f"A table is shaped (rows, columns), and this data is shaped {x.shape}. Flatten its samples.")
    table = replace(table, dtypes=dict.fromkeys(range(x.shape[1]), x.dtype))
    return _gathered(table, {str(at): column for at, column in enumerate(x.T)}, None, expected, False)


def find_column(name: str, names: Sequence[str]) -> int | None:
    """By its exact name, by that in any letter case and spacing, or by its position."""
    if name in names:
        return list(names).index(name)
    near = [at for at, other in enumerate(names) if _folded(other) == _folded(name)]
    if len(near) == 1:
        return near[0]
    return (
        int(name) % len(names) if re.fullmatch(r"-?\d{1,9}", name) and -len(names) <= int(name) < len(names) else None
    )


def _find_columns(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """`find_column` for each requested name, in linear time where the names match exactly."""
    indices = {name: index for index, name in enumerate(names)}
    return [indices[name] if name in indices else find_column(name, names) for name in requested]


def listing(names: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most} more" * (len(names) > most)


def class_key(label: Any) -> float | str:
    """What is equal for 1, 1.0, "1" and True."""
    text = str(label).strip().casefold()
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return text


def _is_interval(cell: Any) -> bool:
    """Whether `cell` is a category of `pandas.cut`."""
    return hasattr(cell, "closed_left")


def _folded(name: str) -> str:
    return normalize_name(name) or name


def _arrays(data: Any) -> tuple[Any, Any]:
    source = next(iter(open_data(data, None)))
    rows = np.arange(source.count)
    if source.count == 0 or source.read(rows[:1]).ndim != 2:
        raise InputError(
            f"{source.origin} is no table. Give a CSV file, a DataFrame, or arrays shaped (rows, columns)."
        )
    labels = None if source.labels is None else source.labels(rows)
    named = labels is not None and source.numbering == "alphabet"
    return source.read(rows), np.array(source.classes)[labels] if named else labels


def _labels(given: Any, rows: int) -> np.ndarray:
    labels = as_array(given)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.shape != (rows,):
        raise InputError(f"There are {rows} rows, and labels shaped {labels.shape}. Give one label for each row.")
    return labels


def _from_frame(table: Table, frame: Any, label: str | None, expected: Expected) -> Table:
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InputError(f"The data has two columns named {next(n for n in names if names.count(n) > 1)!r}. Keep one.")
    series = {name: frame.iloc[:, at] for at, name in enumerate(names)}

    def read(name: str) -> np.ndarray:
        if (gaps := series[name].isna().to_numpy()).any():
            raise InputError(f"Row {gaps.argmax()} of the data has no value for {name!r}. Fill it in, or drop the row.")
        if getattr(series[name].dtype, "kind", "O") in "mMc":
            raise InputError(f"The column {name!r} holds {series[name].dtype}. Convert it to numbers, or drop it.")
        return series[name].to_numpy()

    named = all(isinstance(name, str) for name in frame.columns)
    table = _gathered(table, {name: column.to_numpy() for name, column in series.items()}, label, expected, named, read)
    taken = [name for name in names if name not in table.carried]
    known, types = {}, dict(table.types)
    if named:
        taken = [taken[index or 0] for index in _find_columns(table.names, taken)]
    for column, name in enumerate(taken):
        if series[name].dtype.name == "category":
            known[column], types[column] = series[name].cat.categories.tolist(), "category"
    positions = {name: index for index, name in enumerate(names)}
    features = frame.iloc[:, [positions[name] for name in taken]]
    table = replace(table, dtypes=dict(enumerate(features.dtypes)), frame=features)
    index = [key if isinstance(key, int | str) else str(key) for key in frame.index.tolist()]
    headings = [key for key in frame.columns.tolist() if isinstance(key, int) and str(key) in table.names]
    headings_or_none = headings if len(headings) == len(table.names) else None
    return replace(table.knowing(known), types=types, index=index, headings=headings_or_none)


def _gathered(
    table: Table, raw: dict[str, np.ndarray], label: str | None, expected: Expected, named: bool, read: Any = None
) -> Table:
    """`table` with its features and labels. `read` gives a column of `raw` by name, checked and converted."""
    read, origin, notes, names = read or raw.__getitem__, table.origin, [], list(raw)
    if not names or len(raw[names[0]]) == 0:
        raise InputError(f"There are no samples in {origin}.")
    taken = None
    if named and expected.names is not None:
        found_columns = zip(expected.names, _find_columns(expected.names, names), strict=True)
        places = [None if name.isdecimal() and name not in raw else index for name, index in found_columns]
        if missing := [name for name, at in zip(expected.names, places, strict=True) if at is None]:
            raise InputError(f"The model takes columns that {origin} lacks: {listing(missing)}. Add or rename them.")
        taken = [names[at or 0] for at in places]
    if table.labels is None and table.form in ("file", "frame"):
        feature_names = set(taken or ())
        spare = [name for name in names if name not in feature_names]
        if (found := _label_column(label, names, spare, taken is not None, expected, read, origin)) is not None:
            if label is None and _folded(found) not in LABEL_NAMES:
                notes.append(f"The labels are taken from the column {found!r}.")
            table, names = replace(table, labels=read(found), label=found), [name for name in names if name != found]
    if taken is None:
        # pandas writes its index as a first column with no name.
        taken = names[1:] if named and names and re.fullmatch(r"(Unnamed: 0)?", names[0]) else names
    if not taken or expected.width not in (None, len(taken)):
        raise InputError(
            f"The model takes {expected.width or 'some'} features, and {origin} has {len(taken)}: {listing(taken)}. "
            "Keep only the features and the labels."
        )
    feature_names = set(taken)
    carried = {name: raw[name] for name in names if name not in feature_names}
    if carried and (unused := [name for name in carried if name]):
        notes.append(f"The model does not take {counted(len(unused), 'column')}: {listing(unused)}.")
    columns, texts, choices, types = [read(name) for name in taken], {}, {}, {}
    for at, column in enumerate(columns):
        if column.dtype == object and not any(isinstance(cell, str) for cell in column):
            column = np.array(column.tolist())
        if column.dtype.kind == "b":
            choices[at], types[at] = [0.0, 1.0], "bool"
        elif column.dtype.kind not in "iuf":
            cells = column.tolist()
            if not all(isinstance(cell, str) for cell in cells) and not all(map(_is_interval, cells)):
                raise InputError(f"The column {taken[at]!r} mixes text with other values. Give it one type.")
            words, column = np.unique(column if _is_interval(cells[0]) else column.astype(str), return_inverse=True)
            texts[at] = words.tolist()
        columns[at] = column
    single = all(column.dtype == np.float32 for column in columns)
    values = np.stack(columns, 1, dtype=np.float32 if single else np.float64)
    for row, at in np.argwhere(~(np.abs(values) <= LARGEST))[:1].tolist():
        raise InputError(f"Row {row} of {origin} has {values[row, at]} for {taken[at]!r}. Fill it in, or drop the row.")
    names = list(expected.names or taken)
    return replace(
        table, names=names, values=values, texts=texts, choices=choices, types=types, carried=carried, notes=notes
    )


def _label_column(
    label: str | None, names: list[str], spare: list[str], sure: bool, expected: Expected, read: Any, origin: str
) -> str | None:
    """Among the `spare` columns. If `sure`, the model takes none of those."""
    if label is not None:
        if (at := find_column(str(label), names)) is None or names[at] not in spare:
            raise InputError(
                f"{origin} has no column of labels named {label!r}. It has: {listing(spare or names, 40)}."
            )
        return names[at]
    spare = [name for name in spare if not re.fullmatch(r"(Unnamed: 0)?", name)]
    if not spare or (not sure and len(spare) == expected.width and not {*map(_folded, spare)} & {*LABEL_NAMES[:3]}):
        return None
    found = [name for wanted in LABEL_NAMES for name in spare if _folded(name) == wanted][:1]
    if not found and expected.classes is not None:
        keys = set(map(class_key, expected.classes))
        places = spare if sure else [spare[0], spare[-1]]
        found = [name for name in places if set(map(class_key, set(read(name).tolist()))) <= keys]
        if sure and not found and len(spare) == 1 and _folded(spare[0]) != "id":
            return spare[0]
    if len(found) == 1:
        return found[0]
    if expected.classes is None and expected.width is None and origin == "the data":
        return None
    raise InputError(f"Cannot tell which column of {origin} has the labels. Name it with --label or label=.")
