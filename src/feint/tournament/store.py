"""The format of a stored tournament."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feint.core import atomic
from feint.core.claim import claimed
from feint.core.errors import InputError, brief
from feint.tournament.entries import Entry
from feint.tournament.matches import Outcome
from feint.tournament.stage import Turn

FORMAT = 1
MANIFEST = "tournament.json"


def label(entries: Sequence[Entry]) -> str:
    """The name of their files: readable, and distinct on any file system whatever they are called."""
    words = [re.sub(r"[^A-Za-z0-9_-]", "_", entry.name)[:40].lstrip("-") for entry in entries]
    identity = json.dumps([[entry.track, entry.name] for entry in entries])
    return f"{'-vs-'.join(words)}.{hashlib.sha256(identity.encode()).hexdigest()[:10]}".lstrip(".")


@dataclass(frozen=True)
class Store:
    """`tournament.json` is written first and never changes. A match is stored once its record is, which comes last."""

    path: Path

    def record(self, match: str) -> Path:
        return self.path / "matches" / f"{match}.json"

    def album(self, match: str) -> Path:
        return self.path / "examples" / f"{match}.zip"

    def log(self, match: str, entry: Entry) -> Path:
        return self.path / "logs" / f"{match}.{entry.track}.log"

    def inventory(self, entry: Entry) -> Path:
        return self.path / "entries" / f"{label([entry])}.json"

    def begin(self, identity: dict[str, Any]) -> None:
        """Write the manifest, or check that the tournament here is this one."""
        if not (self.path / MANIFEST).exists():
            atomic.write_text(self.path / MANIFEST, json.dumps({"format": FORMAT, **identity}, indent=1) + "\n")
        stored = _manifest(self.path)
        if changed := [name for name in identity if stored.get(name) != identity[name]]:
            raise InputError(
                f"{self.path} holds a tournament that differs in: {', '.join(changed)}. Choose another folder."
            )
        for folder in ("matches", "examples", "logs", "entries"):
            (self.path / folder).mkdir(exist_ok=True)

    def read(self, match: str, key: list[str], seconds: float) -> Outcome | None:
        """The stored outcome, if it came from the same `key` and would be the same under this time limit."""
        with suppress(
            FileNotFoundError, ValueError, KeyError, TypeError, RecursionError
        ):  # a damaged record is played again
            record = json.loads(self.record(match).read_bytes())
            turns = [Turn(**turn) for turn in record["turns"]]
            in_time = all(seconds == record["limit"] or (not turn.late and turn.seconds <= seconds) for turn in turns)
            if record["key"] == key and in_time and (self.album(match).exists() or not record["album"]):
                return Outcome(turns, record["facts"])
        return None

    def forget(self, match: str) -> None:
        """Before a replay, or a kill could leave the old record beside the new examples."""
        self.record(match).unlink(missing_ok=True)

    def write(self, match: str, key: list[str], seconds: float, entries: Sequence[Entry], outcome: Outcome) -> None:
        for entry, turn in zip(entries, outcome.turns, strict=True):
            verdict = "".join(f"\nreferee: the entry {fault}" for fault in turn.faults) + "\n" * bool(turn.faults)
            with atomic.writing(self.log(match, entry)) as file:
                file.write(turn.log + verdict.encode())
        record = {
            "key": key,
            "limit": seconds,
            "album": self.album(match).exists(),
            "turns": [{"seconds": turn.seconds, "late": turn.late, "faults": turn.faults} for turn in outcome.turns],
            "facts": outcome.facts,
        }
        atomic.write_text(self.record(match), json.dumps(record, allow_nan=False))


@contextmanager
def open_store(path: Path) -> Iterator[Store]:
    """Hold the folder against other tournaments."""
    with claimed(path, MANIFEST, _manifest):
        yield Store(path)


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged, or is not feint's ({brief(error)}).") from None
    if newer:
        raise InputError(f"The tournament in {folder} has format {manifest['format']}, which needs a newer feint.")
    return manifest
