"""The files of a 2017 folder, to tell whether it is still the entry that played a stored match."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from feint.core import atomic
from feint.tournament.entries import Entry, Program
from feint.tournament.programs import METADATA

Stamps = dict[str, list[int]]
_CODE = (".py", ".sh", METADATA)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Inventory:
    """Real entries leave logs and caches in their own folders, which must not make them new entries."""

    entry: Entry
    path: Path
    """Where it is stored."""
    out: Path
    """The tournament's own folder, which may lie inside the entry's."""

    def __post_init__(self) -> None:
        self.version, self._stamps, self._digests = "", Stamps(), dict[str, str]()
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self.path.read_bytes())
            self.version, self._stamps, self._digests = stored["version"], stored["stamps"], stored["digests"]
        known, stamps = dict(self._digests), self._survey()
        self._update(_changed(self._stamps, stamps), stamps)
        if self._digests != known or not self.version:
            self.version = hashlib.sha256(json.dumps(self._digests, sort_keys=True).encode()).hexdigest()
        self._save()

    @contextmanager
    def playing(self) -> Iterator[None]:
        """What changes meanwhile is the entry's own doing, unless it is code: someone may be mending that."""
        assert isinstance(self.entry.player, Program)
        before, code = self._survey(), (*_CODE, self.entry.player.entry_point)
        try:
            yield
        finally:
            after = self._survey()
            if own := [name for name in _changed(before, after) if not name.endswith(code)]:
                self._update(own, after)
                self._save()

    def _update(self, names: list[str], stamps: Stamps) -> None:
        for name in names:
            self._stamps.pop(name, None)
            self._digests.pop(name, None)
            with suppress(OSError, KeyError):  # gone, or as unreadable to the entry
                self._stamps[name], self._digests[name] = stamps[name], file_digest(self.entry.home / name)

    def _save(self) -> None:
        atomic.write_text(
            self.path, json.dumps({"version": self.version, "stamps": self._stamps, "digests": self._digests})
        )

    def _survey(self) -> Stamps:
        """Sizes and times spare checkpoints from being read again."""
        stamps = Stamps()
        for path in (path for _, files in walk(self.entry.home, self.out) for path in files):
            with suppress(OSError):
                found, name = path.stat(), path.relative_to(self.entry.home).as_posix()
                stamps[name] = [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        return stamps


def walk(home: Path, out: Path) -> Iterator[tuple[Path, list[Path]]]:
    """The folders that make up an entry, with their plain files. Hidden ones and the tournament's own do not."""
    seen = {out.resolve()}
    for root, folders, files in os.walk(home, followlinks=True):
        here = Path(root)
        if (real := here.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield here, [here / name for name in files if name != ".DS_Store" and (here / name).is_file()]


def _changed(old: Stamps, new: Stamps) -> list[str]:
    return [name for name in old.keys() | new.keys() if old.get(name) != new.get(name)]
