"""The reader of every CSV and TSV file: image labels, features, texts, transcripts and boxes."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from feint.core.errors import InputError

type Row = tuple[int, list[str]]
"""The number of the line on which a record starts, and its cells."""

DELIMITERS = "\t;|,"
"""In order of preference. The comma is last, since decimal commas also split lines into equal widths."""
MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "-", "?"})
DETECTION_LINE_COUNT = 30

_QUOTED_CELL = re.compile(r' *"((?:[^"]|"")*)" *')


def read_lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return file.readlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Make it readable.") from None


def read_rows(path: Path, is_record: Callable[[list[str]], bool] = bool, delimiters: str = DELIMITERS) -> list[Row]:
    """The rows of a file, split by the delimiter that gives the most rows for which `is_record(cells)` holds."""
    lines = read_lines(path)

    def count_records(rows: list[Row]) -> int:
        return sum(len(cells) > 1 and is_record(cells) for _, cells in rows)

    return parse_rows(lines, detect_delimiter(lines, path, count_records, delimiters), path)


def detect_delimiter(
    lines: Sequence[str], path: Path, score: Callable[[list[Row]], int] = lambda rows: 0, delimiters: str = DELIMITERS
) -> str:
    """The delimiter whose first rows have the highest `score` and then, among those, the most rows of one width."""
    ranks = {}
    for delimiter in delimiters:
        try:
            rows = parse_rows(lines[:DETECTION_LINE_COUNT], delimiter, path)
        except InputError:  # under a wrong delimiter, a long line is one cell that exceeds `csv.field_size_limit()`
            rows = []
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        ranks[delimiter] = score(rows), max(widths.values(), default=0)
    return max(ranks, key=ranks.__getitem__)


def parse_rows(
    lines: Sequence[str], delimiter: str, path: Path, *, first_line_number: int = 1, verbatim: bool = False
) -> list[Row]:
    """The rows that are not blank.

    Cells are stripped, and empty cells at the end of a row are dropped. With `verbatim`, for free text, cells stay as
    they are, and a misplaced quote is an error.
    """
    if delimiter == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        records = _split_tsv(lines, first_line_number)
    else:
        records = _split_csv(lines, delimiter, path, first_line_number, strict=verbatim)
    return [(number, cells if verbatim else trimmed) for number, cells in records if (trimmed := trim_cells(cells))]


def trim_cells(cells: Sequence[str]) -> list[str]:
    """The stripped cells, without the empty ones that spreadsheets leave at the end."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def normalize_name(name: object) -> str:
    """A column name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _split_tsv(lines: Sequence[str], first_line_number: int) -> Iterator[Row]:
    """One record a line. Quotes are ordinary characters, unless they enclose every cell in which they occur."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines]
    if all(_QUOTED_CELL.fullmatch(cell) for cells in rows for cell in cells if '"' in cell):
        rows = [[cell.strip()[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells] for cells in rows]
    return enumerate(rows, first_line_number)


def _split_csv(lines: Sequence[str], delimiter: str, path: Path, first_line_number: int, strict: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = first_line_number
    try:
        for cells in reader:
            yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Line {line_number} of {path} cannot be read ({error}). Put quotes around a cell that holds quotes, and "
            "double those; or use tabs, with one record on each line."
        ) from None
