"""Texts and their labels, from a TSV or CSV file or from Python."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.errors import InputError
from feint.io.paths import at_home
from feint.io.readers.delimited import Row, detect_delimiter, normalize_name, parse_rows, read_lines, trim_cells
from feint.io.readers.table import LABEL_NUMBER
from feint.io.source import Source, as_array, unread

MOST_CHARACTERS = 100_000

_TEXT = ("text", "sentence", "review", "content", "comment", "tweet", "message", "utterance", "document", "body")
_LABEL = ("label", "labels", "class", "sentiment", "category", "target", "intent", "y")
_SERIAL = ("", "id", "idx", "index", "unnamed0")
_BLANK = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_HEADER_LINE_COUNT = 10
_FORMS = "a .tsv or .csv file, (texts, labels), a list of texts, or a DataFrame"


@dataclass(frozen=True)
class Corpus:
    texts: Sequence[str]
    source: Source
    """Their number, labels and origin."""


def open_corpus(data: Any, text: str | None, label: str | None) -> Corpus:
    """`text` and `label` name columns. Without them, the usual names are looked for."""
    if isinstance(data, str | os.PathLike):
        return _read(at_home(data), text, label)
    names = list(data) if isinstance(data, Mapping) else getattr(data, "column_names", getattr(data, "columns", None))
    if names is not None:
        names = list(names)
        first, second = _columns(list(map(str, names)), text, label, "the data")
        return _corpus(data[names[first]], None if second is None else data[names[second]], "the data")
    if text or label:
        raise InputError("This data has no columns to name. Leave out text= and label=.")
    if not hasattr(data, "__iter__"):
        raise InputError(f"The data for a text model is {_FORMS}, not {data!r:.60}.")
    items = list(data)
    if all(isinstance(item, str) for item in items[:1]):
        return _corpus(items, None, "the data")
    if all(isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) for item in items) and (
        len(items) != 2 or isinstance(data, list)
    ):
        return _corpus([item[0] for item in items], [item[1] for item in items], "the data")
    if len(items) != 2 or not hasattr(items[0], "__iter__") or isinstance(items[0], Mapping):
        raise InputError(f"The data for a text model is {_FORMS}, not {data!r:.60}.")
    return _corpus(items[0], items[1], "the data")


def _corpus(texts: Any, labels: Any, origin: str, lines: Sequence[int] | None = None) -> Corpus:
    def where(row: int) -> str:
        return f"row {row} of {origin}" if lines is None else f"line {lines[row]} of {origin}"

    texts = list(texts)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"A text model takes strings, and {where(row)} is {text!r:.40}. Correct or remove it.")
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"The text in {where(row)} is over the limit of {MOST_CHARACTERS:,} characters. Cut it.")
    texts, count = list(map(str, texts)), len(texts)
    if count and not any(map(str.strip, texts)):
        raise InputError(f"Every text in {origin} is empty. Check which column holds the text.")
    if labels is None or not count:
        return Corpus(texts, Source(count, unread, origin=origin))
    values = np.atleast_1d(as_array(labels if hasattr(labels, "shape") or np.isscalar(labels) else list(labels)))
    if len(values) != count:
        raise InputError(f"There are {count:,} texts and {len(values):,} labels. Give each text one label.")
    classes = None
    if values.dtype.kind not in "biuf":
        cells = ["" if value is None else str(value).strip() for value in values.reshape(count)]
        numbers = [float(cell.replace(",", ".")) if LABEL_NUMBER.fullmatch(cell) else math.nan for cell in cells]
        numeric = 2 * np.isfinite(numbers).sum() > count
        for row, (cell, number) in enumerate(zip(cells, numbers, strict=True)):
            if cell.lower() in _BLANK or (numeric and not (number.is_integer() and number >= 0)):
                raise InputError(
                    f"The label in {where(row)} is {cell!r:.40}. Give a class name, or a number from 0 up."
                )
        spellings = {cell.casefold(): cell for cell in reversed(cells)}
        names, places = np.unique([cell.casefold() for cell in cells], return_inverse=True)
        values, classes = (np.array(numbers), None) if numeric else (places, [spellings[name] for name in names])
    numbering = "model" if classes is None else "alphabet"
    described = None if lines is None else [where(row) for row in range(count)]
    return Corpus(texts, Source(count, unread, values.__getitem__, classes, numbering, described, origin))


def _read(path: Path, text: str | None, label: str | None) -> Corpus:
    if not path.is_file():
        raise InputError(f"There is no file {path}. The data for a text model is {_FORMS}.")
    lines = read_lines(path)
    known = {*_TEXT, *_LABEL, *(normalize_name(name) for name in (text, label) if name)}

    def count_known_names(cells: list[str]) -> int:
        return len(known & set(map(normalize_name, cells)))

    def score_header(rows: list[Row]) -> int:
        return max((count_known_names(cells) for number, cells in rows if number <= _HEADER_LINE_COUNT), default=0)

    # A title may stand above the header.
    delimiter = detect_delimiter(lines, path, score_header)
    candidates = parse_rows(lines[:_HEADER_LINE_COUNT], delimiter, path)
    if not score_header(candidates):
        first = next((line.strip() for line in lines if line.strip()), None)
        if first is None:
            raise InputError(f"There are no samples in {path}.")
        raise InputError(
            f"{path} starts with {first!r:.60}, which names no column of text.\n"
            "Name the columns text and label in a first line, or give their names with --text and --label."
        )
    header_line, names = max(candidates, key=lambda row: count_known_names(row[1]))
    first_column, second_column = _columns(names, text, label, str(path))
    rows = parse_rows(lines[header_line - 1 :], delimiter, path, first_line_number=header_line, verbatim=True)
    rows = [(number, cells) for number, cells in rows[1:] if trim_cells(cells) != names]
    for number, cells in rows:
        if len(trim_cells(cells)) > len(names) or len(cells) <= max(first_column, second_column or 0):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} cells, and the header has {len(names)}. "
                "Complete the line, or put quotes around a text that holds the separator."
            )
    labels = None if second_column is None else [cells[second_column] for _, cells in rows]
    return _corpus([cells[first_column] for _, cells in rows], labels, str(path), [number for number, _ in rows])


def _columns(names: list[str], text: str | None, label: str | None, origin: str) -> tuple[int, int | None]:
    """The places of the text and of the labels, if there are any."""
    plain, listed = list(map(normalize_name, names)), ", ".join(f"{name!r:.30}" for name in names[:10])

    def find(given: str | None, usual: Sequence[str], taken: int | None) -> int | None:
        if given in names and names.count(given) == 1:
            return names.index(given)
        for name in [normalize_name(given)] if given else usual:
            if plain.count(name) > 1:
                raise InputError(f"There are two columns named {name} in {origin}. Keep one.")
            if name in plain and plain.index(name) != taken:
                return plain.index(name)
        if given:
            raise InputError(f"There is no column {given!r} in {origin}. It has: {listed}.")
        return None

    first = find(text, _TEXT, find(label, (), None))
    second = find(label, _LABEL, first)
    others = [place for place, name in enumerate(plain) if place not in (first, second) and name not in _SERIAL]
    if first is None and len(others) == 1:
        first = others.pop()
    if first is None or first == second:
        raise InputError(f"Cannot tell which column of {origin} has the text: {listed}. Name it with --text.")
    if second is None and others:
        raise InputError(
            f"Cannot tell which column of {origin} has the labels: {listed}.\n"
            "Name it with --label or, if there are none, give the column of text alone."
        )
    return first, second
