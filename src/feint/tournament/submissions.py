"""The entries of a tournament, from a TOML file, a folder of folders, or Python."""

import os
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.tournament.entries import TRACKS, Attacker, Defender, Entry, Location, Track, located
from feint.tournament.programs import METADATA, read_program

Submissions = Location | Mapping[str, Attacker | Defender | Location]
_SECTIONS: dict[str, Track] = {f"{track}s": track for track in TRACKS}
_DEPTH = 2  # the 2017 toolkit keeps each track in a folder of its own


@dataclass
class Roster:
    entries: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_folders(self, folder: Path) -> None:
        """The entry in `folder`, or those below it."""
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Check the path.")
        found = list(_homes(folder, _DEPTH))
        if not found:
            raise InputError(f"{folder} holds no entry. Each needs a folder with a {METADATA}; or give a TOML file.")
        self.entries += [read_program(home, Path(os.path.normpath(home.absolute())).name) for home in found]
        used = {*found, *(parent for home in found for parent in home.parents)}
        for parent in sorted({home.parent for home in found if home != folder}):
            others = [path for path in _visible(parent) if path not in used]
            for path in (path for path in others if path.suffix == ".zip" or any(path.glob("*.sh"))):
                self.warnings.append(f"{path} did not play: an entry is an unpacked folder with a {METADATA}.")


def read_submissions(submissions: Submissions) -> Roster:
    roster = Roster()
    if isinstance(submissions, Mapping):
        roster.entries = [_given(name, player) for name, player in submissions.items()]
    elif not isinstance(submissions, str | os.PathLike):
        raise InputError(f"Entries are a TOML file, a folder, or a dict by name, not {submissions!r:.60}.")
    elif (path := located(submissions)).is_dir():
        roster.add_folders(path)
    else:
        _read_toml(path, roster)
    for (track, name), count in Counter((entry.track, entry.name) for entry in roster.entries).items():
        if count > 1:
            raise InputError(f"{count} entries of the type {track} are called {name!r}. Give each its own name.")
    roster.entries.sort(key=lambda entry: (TRACKS.index(entry.track), entry.name))
    return roster


def _homes(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.lexists(folder / METADATA):
        yield folder
    elif depth:
        for inner in filter(Path.is_dir, _visible(folder)):
            yield from _homes(inner, depth - 1)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _given(name: Any, player: Any) -> Entry:
    if not isinstance(name, str):
        raise InputError(f"An entry's name is text, not {name!r:.60}.")
    if isinstance(player, str | os.PathLike):
        return read_program(located(player), name)
    if not isinstance(player, Attacker | Defender):
        raise InputError(f"The entry {name} must be an Attacker, a Defender or a folder, not {player!r:.60}.")
    return Entry.of(name, player, Path.cwd())


def _read_toml(path: Path, roster: Roster) -> None:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Give a TOML file or a folder of entries.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8 ({error}). Correct it, or give a folder of entries.") from None
    home = path.absolute().parent
    for folder in _texts(document.pop("folders", []), f"folders in {path}"):
        roster.add_folders(located(folder, home))
    for section, tables in document.items():
        if section not in _SECTIONS or not isinstance(tables, dict):
            headings = ", ".join(f"[{name}.NAME]" for name in _SECTIONS)
            raise InputError(f"{path} has {section!r} where it takes {headings}, and a list of folders.")
        for name, table in tables.items():
            try:
                roster.entries.append(_entry(name, _SECTIONS[section], table, home))
            except InputError as error:
                raise InputError(f"[{section}.{name}] in {path}: {error}") from None


def _entry(name: str, track: Track, table: Any, home: Path) -> Entry:
    if not isinstance(table, dict):
        raise InputError("An entry is a table of settings under a heading of its own.")
    if "folder" not in table:
        return Entry.of(name, _defender(table) if track == "defense" else _attacker(table, track), home)
    if len(table) > 1 or not isinstance(table["folder"], str):
        raise InputError('A folder takes one path and no other setting, as in folder = "entries/mine".')
    entry = read_program(located(table["folder"], home), name)
    if entry.track != track:
        raise InputError(f"Its {METADATA} gives the type {entry.track}. Move it to [{entry.track}s.NAME].")
    return entry


def _defender(table: Any) -> Defender:
    table = table if isinstance(table, dict) else {"model": table}
    known = [setting.name for setting in fields(Defender)]
    if unknown := [key for key in table if key not in known]:
        raise InputError(f"A model has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    if not isinstance(table.get("model"), str) or not isinstance(table.get("weights", ""), str):
        raise InputError('A model and its weights are named in quotes, as in model = "models.py:net".')
    _texts(table.get("defenses", []), "defenses")
    return Defender(**table)


def _attacker(table: dict[str, Any], track: Track) -> Attacker:
    settings = {key.replace("-", "_"): _number(value) for key, value in table.items()}
    method, surrogates, seed = settings.pop("method", None), settings.pop("surrogates", []), settings.pop("seed", 0)
    if not isinstance(method, str):
        raise InputError('An attack needs a method, such as method = "pgd". `feint list` has them all.')
    models = [*map(_defender, surrogates if isinstance(surrogates, list) else [surrogates])]
    return Attacker(method, models, targeted=track == "targeted_attack", settings=settings, seed=seed)


def _number(value: Any) -> Any:
    """TOML has no fractions, so "2/255" comes as text."""
    try:
        return float(Fraction(value)) if isinstance(value, str) and "/" in value else value
    except ValueError, ZeroDivisionError:
        return value


def _texts(value: Any, what: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise InputError(f"{what} is a list of names in quotes, not {value!r:.60}.")
    return values
