"""A CSV file of features."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.errors import InputError
from feint.io.readers.delimited import (
    DETECTION_LINE_COUNT,
    MISSING_VALUES,
    detect_delimiter,
    normalize_name,
    parse_rows,
    read_lines,
)

_NUMERIC = re.compile(r"[-+(\u2212]?[$€£]? ?[-+]?[\d.,' \xa0\u202f]*\d[.]?([eE][-+]?\d+)? ?[%$€£)-]?")
_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_FILE_HEADINGS = {"filename", "file", "filepath", "path", "imagepath", "imageid", "image", "imagename"}
_MEDIA = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".wav", ".flac")


@dataclass(frozen=True)
class Sheet:
    path: Path
    has_header: bool
    columns: dict[str, np.ndarray]
    """Of strings, by name."""
    lines: list[int]

    def column(self, name: str) -> np.ndarray:
        """Numbers where most of its cells are, and else truth values or text."""
        cells = self.columns[name]
        try:
            if np.isfinite(numbers := cells.astype(float)).all():
                return numbers
        except ValueError:
            pass
        words = Counter(cells.tolist())
        if {word.lower() for word in words} <= {"true", "false"}:
            return np.array([cell.lower() == "true" for cell in cells])
        filled = sum(count for word, count in words.items() if word.lower() not in MISSING_VALUES)
        numeric = 2 * sum(count for word, count in words.items() if _NUMERIC.fullmatch(word)) > filled
        commas = [word for word in words if "," in word]
        if all(map(_COMMA.fullmatch, words)) and not all(map(_THOUSANDS.fullmatch, commas)):
            return np.array([cell.replace(",", ".") for cell in cells], float)
        for line, cell in zip(self.lines, cells, strict=True):
            where = f"Line {line} of {self.path} has"
            if not cell or (numeric and cell.lower() in MISSING_VALUES):
                raise InputError(f"{where} no value for {name!r}. Fill it in, or remove the line.")
            if numeric and not _is_number(cell):
                raise InputError(f"{where} {cell!r} for {name!r}. Write a plain number, such as 1234.5.")
        return cells


def is_sheet(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in (".csv", ".tsv")


def holds_features(path: Path) -> bool:
    """Whether its first lines have numbers in several columns, and name no images or recordings."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            head = list(islice(file, DETECTION_LINE_COUNT))
        rows = [row for _, row in parse_rows(head, detect_delimiter(head, path), path)]
    except OSError, InputError:
        return False
    cells = [cell.lower() for row in rows for cell in row]
    if any(cell.endswith(_MEDIA) or normalize_name(cell) in _FILE_HEADINGS for cell in cells):
        return False
    if not rows or len(rows[-1]) < 3 or sum(bool(_NUMERIC.fullmatch(cell)) for cell in rows[-1]) < 2:
        return False
    try:
        folders = [path.parent, *islice(filter(Path.is_dir, path.parent.iterdir()), 100)]
    except OSError:
        return True
    return not any(os.path.isfile(f"{at}/{rows[-1][0]}{end}") for at in folders for end in _MEDIA[:3])  # noqa: PTH113


def read_sheet(path: Path) -> Sheet:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the data.")
    text = read_lines(path)
    lines = parse_rows(text, detect_delimiter(text, path), path)
    if not lines:
        raise InputError(f"There are no samples in {path}.")
    # A title may stand above.
    width = Counter(len(row) for _, row in lines[:DETECTION_LINE_COUNT][::-1]).most_common(1)[0][0]
    lines = lines[next(at for at, (_, row) in enumerate(lines) if 2 * len(row) > width) :]
    first, second = lines[0][1], lines[min(1, len(lines) - 1)][1]
    pairs = [(bool(_NUMERIC.fullmatch(a)), bool(_NUMERIC.fullmatch(b))) for a, b in zip(first, second, strict=False)]
    counting = len(first) > 2 and first[:-1] == [str(at) for at in range(len(first) - 1)] and not first[-1].isdecimal()
    has_header = (False, True) in pairs or not any(above for above, _ in pairs) or counting
    names, lines = (first, lines[1:]) if has_header else ([str(at) for at in range(width)], lines)
    if len(set(names)) < len(names):
        raise InputError(f"{path} has two columns named {next(n for n in names if names.count(n) > 1)!r}. Keep one.")
    cells = np.full((len(lines), len(names)), "", object)
    for at, (number, row) in enumerate(lines):
        if len(row) > len(names):
            raise InputError(f"Line {number} of {path} has more cells than the first. Quote cells with a separator.")
        cells[at, : len(row)] = row
    return Sheet(path, has_header, dict(zip(names, cells.T, strict=True)), [number for number, _ in lines])


def _is_number(cell: str) -> bool:
    try:
        return bool(np.isfinite(float(cell)))
    except ValueError:
        return False
