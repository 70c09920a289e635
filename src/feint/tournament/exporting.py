"""feint's own entries as folders in the 2017 format, each with the files that it loads."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from feint.core.errors import InputError
from feint.tournament.copies import copy_entry
from feint.tournament.entries import Entry, Program
from feint.tournament.parcels import write_parcel
from feint.tournament.programs import METADATA
from feint.tournament.referee import check_attacks
from feint.tournament.stage import Stage
from feint.tournament.versions import Versions

_LOADING_SECONDS = 500
_SCRIPT = """#!/bin/sh
# Needs a Python that has feint: $FEINT_PYTHON, the one that exported this folder, or python3.
python=${{FEINT_PYTHON:-{python}}}
command -v "$python" > /dev/null || python=python3
exec "$python" -P -m feint.tournament "$(dirname "$0")" "$@"
"""


def export_entries(entries: Sequence[Entry], out: Path, stage: Stage) -> list[Path]:
    """A new folder in `out` for each. All are checked before any appears."""
    check_attacks(entries, may_query=True)
    names = [re.sub(r"[/\x00-\x1f]|^\.|^$", "_", entry.name) for entry in entries]
    folded = [name.casefold() for name in names]
    # Entries of different tracks may share a name, and then go in a folder for each track.
    apart = len(set(folded)) < len(names)
    places = [out / (f"{entry.track}s" * apart) / name for entry, name in zip(entries, names, strict=True)]
    for place in places:
        if os.path.lexists(place) or (apart and place.parent.is_symlink()) or places.count(place) > 1:
            raise InputError(f"{place} is taken. Remove it, rename the entry, or export to another folder.")
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=out) as drafts:
        for number, entry in enumerate(entries):
            _export(entry, Path(drafts) / str(number), out, Versions(stage, _LOADING_SECONDS))
        for number, place in enumerate(places):
            place.parent.mkdir(exist_ok=True)
            (Path(drafts) / str(number)).rename(place)
    return places


def _export(entry: Entry, folder: Path, out: Path, versions: Versions) -> None:
    copy = copy_entry(entry, files := folder / "files", out, versions, reachable_only=True)
    assert not isinstance(copy.player, Program)
    needed = any(path.is_file() for path in files.rglob("*"))
    write_parcel(folder, copy.player, copy.home if needed else folder)
    if not needed:
        shutil.rmtree(files)
    metadata = {"type": entry.track, "entry_point": "run.sh", "container": "python:3"}
    (folder / METADATA).write_text(json.dumps(metadata, indent=1) + "\n")
    (folder / "run.sh").write_text(_SCRIPT.format(python=shlex.quote(sys.executable)))
    (folder / "run.sh").chmod(0o755)
