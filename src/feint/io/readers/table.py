"""A CSV file that gives each image its label."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feint.core.errors import InputError
from feint.io.readers.delimited import MISSING_VALUES, Row, normalize_name, read_rows

_FILE = ("filename", "file", "filepath", "path", "imagepath", "imageid", "image", "imagename", "name", "id")
LABEL_NAMES = (
    "truelabel",
    "label",
    "labels",
    "classid",
    "classindex",
    "class",
    "classname",
    "category",
    "target",
    "y",
)
# 1.000 is left out: it is a thousand in some countries.
LABEL_NUMBER = re.compile(r"(?!.*[.,]\d{3}$)[-+]?\d{1,9}([.,]\d+)?([eE][-+]?0?\d)?")


@dataclass(frozen=True)
class Table:
    images: list[str]
    labels: np.ndarray
    """Class numbers, or class names."""
    from_nips: bool


def read_table(path: Path, images: list[str], wanted: Sequence[str] = LABEL_NAMES) -> Table | None:
    """The labels in the order of the file, or None if it names none of `images`, or no `wanted` column."""
    spellings = defaultdict(list)
    for image in images:
        name = image.rpartition("/")[2]
        for spelling in {image, name, image.rpartition(".")[0], name.rpartition(".")[0]}:
            spellings[spelling].append(image)

    def find(cell: str) -> list[str]:
        cell = cell.replace("\\", "/").removeprefix("./")
        return [cell] if cell in spellings.get(cell, ()) else spellings.get(cell, [])

    lines = read_rows(path, lambda cells: any(map(find, cells)))
    if not any(find(cell) for _, row in lines for cell in row):
        return None
    header, lines = _header(lines)
    if header and not set(wanted) & set(header):
        return None
    if header:
        label = next(header.index(name) for name in wanted if name in header)
        named = [header.index(name) for name in _FILE if name in header]
        columns = named or [column for column in range(len(header)) if column != label]
        file = max(columns, key=lambda c: sum(bool(find(_cell(row, c))) for _, row in lines))
        if header.count(header[label]) > 1:
            raise InputError(f"{path} has two columns named {header[label]}. Keep one.")
    elif all(len(row) == 2 for _, row in lines):
        file, label = 0, 1
        first = lines[0][1]
        is_heading = not find(first[0]) and "." not in first[0] and not LABEL_NUMBER.fullmatch(first[1])
        lines = lines[is_heading:]
    else:
        raise InputError(f"Cannot tell which column of {path} has the labels. Name two filename and label.")

    listed: dict[str, int] = {}
    for number, row in lines:
        where, name = f"Line {number} of {path}", _cell(row, file)
        if header and len(row) > len(header):
            raise InputError(f"{where} has more cells than the header. Quote cells that hold the separator.")
        if len(matches := find(name)) != 1:
            problem = "fits several images" if matches else "is not an image in that folder"
            raise InputError(f"{where} names {name!r}, which {problem}. Correct or remove the line.")
        if listed.setdefault(matches[0], number) != number:
            raise InputError(f"{where} repeats {name!r} from line {listed[matches[0]]}. Keep one of them.")
    labels = _labels([(number, _cell(row, label)) for number, row in lines], path)
    return Table(list(listed), labels, {"imageid", "truelabel"} <= set(header) and labels.dtype.kind == "i")


def _header(lines: list[Row]) -> tuple[list[str], list[Row]]:
    """The column names and the lines below them. A title may stand above."""
    for place, (_, row) in enumerate(lines[:10]):
        names = list(map(normalize_name, row))
        if len(names) > 1 and set(names) & set(LABEL_NAMES):
            return names, lines[place + 1 :]
    return [], lines


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _labels(cells: list[tuple[int, str]], path: Path) -> np.ndarray:
    values = [float(cell.replace(",", ".")) if LABEL_NUMBER.fullmatch(cell) else np.nan for _, cell in cells]
    numeric = 2 * sum(bool(re.fullmatch(r"[-+\d.,eE ]*\d", cell)) for _, cell in cells) > len(cells)
    for (number, cell), value in zip(cells, values, strict=True):
        if cell.lower() in MISSING_VALUES or (numeric and not value.is_integer()):
            raise InputError(f"Line {number} of {path} has the label {cell!r}. Give a class, or remove the line.")
    return np.array(values).astype(np.int64) if numeric else np.array([cell for _, cell in cells])
