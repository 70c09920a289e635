"""Matches on workers, which have none of the user's files. Each gets a copy of an entry when it first plays it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from feint.core import atomic
from feint.core.progress import Progress
from feint.evaluation.spread.crew import Crew, Errand
from feint.evaluation.spread.packing import pack, pack_with_code
from feint.evaluation.spread.place import kind_of
from feint.tournament.copies import copy_entry
from feint.tournament.entries import Entry, Program
from feint.tournament.fixtures import Fixture, Match
from feint.tournament.inventory import walk
from feint.tournament.matches import Outcome
from feint.tournament.stage import Stage, open_stage
from feint.tournament.store import Store
from feint.tournament.versions import Versions

_VENUE = "venue"


@dataclass
class Luggage:
    """An entry with its files. Its home is relative to where they are unpacked."""

    entry: Entry
    folders: list[str] = field(default_factory=list)
    files: dict[str, tuple[int, bytes]] = field(default_factory=dict)
    """The mode and the contents of each."""

    def take(self, root: Path, out: Path) -> Luggage:
        for folder, files in walk(root, out):
            self.folders.append(folder.relative_to(root).as_posix())
            self.files |= {f.relative_to(root).as_posix(): (f.stat().st_mode, f.read_bytes()) for f in files}
        return self

    def unpack(self, root: Path) -> Entry:
        for folder in self.folders:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, (mode, content) in self.files.items():
            (root / name).write_bytes(content)
            (root / name).chmod(mode)
        return replace(self.entry, home=root / self.entry.home)


class Venue:
    """A worker's stage. It is never closed: the stage's host clears up once the worker has ended."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules, self._open = modules, ExitStack()

    @cached_property
    def _stage(self) -> Stage:
        return self._open.enter_context(open_stage(self._modules))

    def play(self, match: Match, album: bytes, held: dict[str, Any]) -> tuple[Outcome, bytes | None]:
        """The outcome, and the album that the match made."""
        stage, sides = self._stage, {}
        for name, key in _sides(match).items():
            if isinstance(held[key], Luggage):
                held[key] = held[key].unpack(self._open.enter_context(stage.scratch()))
            sides[name] = held[key]
        with stage.scratch() as folder:
            given, made = folder / "given.zip", folder / "made.zip"
            given.write_bytes(album)
            outcome = replace(match, album=given, **sides).play(stage, made)
            return outcome, made.read_bytes() if made.exists() else None


@dataclass
class Tour:
    """The referee's end."""

    crew: Crew
    store: Store
    versions: Versions
    modules: Sequence[str]
    scratch: Path
    _packed: dict[str, Path] = field(default_factory=dict)

    def play(self, fixtures: Sequence[Fixture], begin: Callable[[Fixture], None]) -> Iterator[tuple[Fixture, Outcome]]:
        """In the order in which they end, each with its album in the store."""
        self.crew.hire(kind_of(str(self.crew.place)) or "cpu", len(fixtures))
        for entry in (entry for fixture in fixtures for entry in fixture.match.entries):
            if str(entry) not in self._packed:
                self._pack(entry)

        def errands() -> Iterator[Errand]:
            for number, fixture in enumerate(fixtures):
                begin(fixture)
                yield self._errand(number, fixture)

        for number, (outcome, album) in self.crew.run(errands(), _unheard):
            if album is not None:
                with atomic.writing(self.store.album(fixtures[number].name)) as file:
                    file.write(album)
            yield fixtures[number], outcome

    def _pack(self, entry: Entry) -> None:
        """Onto the disk, since all of them together may not fit in memory."""
        if isinstance(entry.player, Program):
            luggage = Luggage(replace(entry, home=Path())).take(entry.home, self.store.path)
        else:
            copy = copy_entry(entry, root := self.scratch / "copy", self.store.path, self.versions, broken=True)
            luggage = Luggage(replace(copy, home=copy.home.relative_to(root))).take(root, self.store.path)
            shutil.rmtree(root)
        path = self._packed[str(entry)] = self.scratch / str(len(self._packed))
        path.write_bytes(pack_with_code(luggage))

    def _errand(self, number: int, fixture: Fixture) -> Errand:
        match, sides = fixture.match, _sides(fixture.match)
        needs = {key: self._packed[key].read_bytes for key in sides.values()}
        # The entries' players travel once, in their luggage.
        light: dict[str, Any] = {name: replace(getattr(match, name), player=Program("")) for name in sides}
        work = pack(partial(_play, replace(match, **light), match.album.read_bytes()))
        return Errand(number, f"the match of {fixture}", work, {_VENUE: partial(pack, Venue(self.modules)), **needs})


def _play(match: Match, album: bytes, held: dict[str, Any], progress: Progress) -> tuple[Outcome, bytes | None]:
    return held[_VENUE].play(match, album, held)


def _sides(match: Match) -> dict[str, str]:
    """The key of each entry, by the match's field for it."""
    return {f.name: str(getattr(match, f.name)) for f in fields(match) if isinstance(getattr(match, f.name), Entry)}


def _unheard(number: int, stage: str, share: float) -> None:
    pass
