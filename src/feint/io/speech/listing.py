"""A table that lists WAV files, with their transcripts and target phrases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from feint.core.errors import InputError
from feint.io.readers.delimited import normalize_name, read_rows

_FILE = ("file", "filename", "path", "filepath", "wav", "wavfilename", "audio", "audiofilepath", "clip", "name", "id")
_TRANSCRIPT = ("transcript", "transcription", "text", "sentence", "reference", "label")
_TARGET = ("attacktarget", "targetphrase", "targettext", "targettranscript", "target")


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    transcripts: list[str] | None
    targets: list[str] | None
    target_column: str | None


def read_listing(path: Path, text: str | None, target: object) -> Listing | None:
    """The table at `path`, or None if it names no WAV file.

    `text` names the column of the transcripts. `target` may name that of the targets, and None looks for one.
    """
    lines = read_rows(path, lambda cells: _names_wav(path, cells))
    first = next((place for place, (_, row) in enumerate(lines) if _names_wav(path, row)), None)
    if first is None:
        return None
    above = [place for place in range(first) if {*_FILE, *_TRANSCRIPT} & set(map(normalize_name, lines[place][1]))]
    if first:
        at = max(above or [first - 1], key=lambda place: len(lines[place][1]))
        titles, lines = lines[at][1], lines[at + 1 :]
    elif all(len(row) == 2 for _, row in lines):
        titles = ["file", "transcript"]
    else:
        raise InputError(f"{path} has no header. Add one, with the columns file, transcript and optionally target.")
    header = list(map(normalize_name, titles))
    for number, row in lines:
        if len(row) > len(header) or any("\n" in cell for cell in row):
            raise InputError(f"Line {number} of {path} does not fit the header. Check its separators and quotes.")
    columns = list(zip(*(row + [""] * (len(header) - len(row)) for _, row in lines), strict=True))

    def find(names: Sequence[str]) -> int | None:
        name = next((name for name in names if name in header), None)
        if name is not None and header.count(name) > 1:
            raise InputError(f"{path} has two columns named {titles[header.index(name)]}. Keep one.")
        return None if name is None else header.index(name)

    def cells(column: int | None) -> list[str] | None:
        if column is not None and "" in columns[column]:
            number = lines[columns[column].index("")][0]
            raise InputError(f"Line {number} of {path} has nothing under {titles[column]}. Fill it in, or remove it.")
        return None if column is None else list(columns[column])

    file = max(range(len(header)), key=lambda column: sum(_names_wav(path, [cell]) for cell in columns[column]))
    said = find(_TRANSCRIPT if text is None else [normalize_name(text)])
    aimed = find(_TARGET if target is None else [normalize_name(target)] if target in titles else [])
    unused = [title for column, title in enumerate(titles) if title and column not in (file, said, aimed)]
    if said is None and (text is not None or (unused and aimed is None)):
        wanted = "for the transcripts" if text is None else f"named {text!r}"
        raise InputError(f"{path} has no column {wanted}. Name one of {', '.join(titles)} with --text or text=.")
    listed: dict[Path, int] = {}
    for (number, _), cell in zip(lines, columns[file], strict=True):
        if (wav := _locate(path, cell)) is None:
            raise InputError(f"Line {number} of {path} names {cell!r}, which is no WAV file. Correct or remove it.")
        if listed.setdefault(wav, number) != number:
            raise InputError(f"Line {number} of {path} repeats {cell!r} from line {listed[wav]}. Keep one of them.")
    return Listing(list(listed), cells(said), cells(aimed), None if aimed is None else titles[aimed])


def _names_wav(table: Path, row: list[str]) -> bool:
    return any(cell.lower().endswith(".wav") or _locate(table, cell) for cell in row)


def _locate(table: Path, cell: str) -> Path | None:
    """The WAV file that a cell names, with or without its ending, from the table's folder."""
    name = cell.replace("\\", "/")
    file = table.parent / (name if name.lower().endswith(".wav") else f"{name}.wav")
    try:
        return file if file.is_file() else None
    except OSError:  # a transcript may be too long for a name
        return None
