"""One of feint's own entries, as the file that an exported folder runs."""

import json
import pickle
from dataclasses import asdict, replace
from pathlib import Path

from feint.core import pickling
from feint.core.errors import InputError, brief
from feint.tournament.entries import Attacker, Defender, Entry

FORMAT = 1
PARCEL = "feint-entry.json"
_OBJECTS = "feint-entry.pickle"


def write_parcel(folder: Path, player: Attacker | Defender, home: Path) -> None:
    """`home` is where its paths start, inside `folder`. Only an entry made of Python objects needs a pickle."""
    parcel = {"format": FORMAT, "home": home.relative_to(folder).as_posix()}
    try:
        text = json.dumps(parcel | {"player": asdict(player)}, indent=1)
    except TypeError:
        (folder / _OBJECTS).write_bytes(pickling.dumps(player))
        text = json.dumps(parcel | {"player": None}, indent=1)
    (folder / PARCEL).write_text(text + "\n")


def read_parcel(folder: Path) -> tuple[Attacker | Defender | None, Path]:
    """The player and its home. One that is pickled is None, since reading it runs code: see `unpickled`."""
    try:
        parcel = json.loads((folder / PARCEL).read_bytes())
        if parcel["format"] > FORMAT:
            raise InputError(f"{folder} was exported by a newer feint (format {parcel['format']}). Upgrade.")
        given, home = parcel["player"], folder / parcel["home"]
        if given is None or "model" in given:
            return given and Defender(**given), home
        return Attacker(**given | {"surrogates": [Defender(**model) for model in given["surrogates"]]}), home
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / PARCEL} is damaged ({brief(error)}). Export the entry again.") from None


def unpickled(folder: Path) -> Attacker | Defender:
    return pickle.loads((folder / _OBJECTS).read_bytes())


def unwrapped(entry: Entry) -> Entry:
    """An exported folder as the entry that it was, which can make and answer queries."""
    if isinstance(entry.player, Attacker | Defender) or not (entry.home / PARCEL).exists():
        return entry
    player, home = read_parcel(entry.home)
    return entry if player is None else replace(entry, player=player, home=home)
