"""Folders in the 2017 format: their `metadata.json`, and the command that starts them."""

import json
import os
import shutil
from pathlib import Path, PurePath

from feint.core.errors import InputError
from feint.tournament.entries import TRACKS, Entry, Program

METADATA = "metadata.json"
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_BOM = b"\xef\xbb\xbf"
_LONGEST_SCRIPT = 100_000  # Linux takes 128 KiB in one argument


def read_program(folder: Path, name: str) -> Entry:
    path = folder / METADATA
    try:
        metadata = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). An entry's folder needs that file.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Correct it, or move the entry away.") from None
    given = metadata if isinstance(metadata, dict) else {}
    track, start = given.get("type"), given.get("entry_point")
    if track not in TRACKS:
        raise InputError(f'{path} needs a "type", one of {", ".join(TRACKS)}, not {track!r:.60}.')
    if not isinstance(start, str) or not start.isprintable() or not _is_inside(PurePath(start)):
        raise InputError(f'{path} needs an "entry_point": a file in its folder, such as "run.sh", not {start!r:.60}.')
    return Entry(name, track, Program(PurePath(start).as_posix()), folder.absolute())


def command(folder: Path, program: Program) -> list[str]:
    """The words that start the entry point from its folder, however it was saved.

    Archives lose the executable bit, Windows adds carriage returns, and a container's interpreters may be elsewhere
    here. So the first line is read here and not by the kernel. The file itself is never changed.
    """
    start = f"./{program.entry_point}"
    try:
        with (folder / start).open("rb") as file:
            saved = file.read(_LONGEST_SCRIPT)
    except OSError:
        return [start]  # starting it puts the cause in the entry's log
    text = saved.removeprefix(_BOM).replace(b"\r\n", b"\n")
    if b"\0" in text:
        return [start]
    words = os.fsdecode(text.partition(b"\n")[0][2:]).split() if text.startswith(b"#!") else []
    words = words or ["python" if start.endswith(".py") else shutil.which("bash") or "sh"]
    if PurePath(words[0]).name == "env" and len(words) == 2:
        words = words[1:]
    if not (folder / words[0]).exists():
        words[0] = PurePath(words[0]).name
    if PurePath(words[0]).name in _SHELLS and text != saved and len(saved) < _LONGEST_SCRIPT:
        return [*words, "-c", os.fsdecode(text), start]
    return [*words, start]


def _is_inside(path: PurePath) -> bool:
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
