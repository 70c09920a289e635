"""The matches of 2017. A match holds all that it needs, reads one album, and touches no stored tournament."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from feint.core.text import counted
from feint.tournament import albums, players, programs
from feint.tournament.albums import Named, Unusable
from feint.tournament.entries import Entry, Program
from feint.tournament.labels import TARGETS, read_labels, why_absent, write_labels
from feint.tournament.stage import Stage, Turn

_LINE_BYTES = 4096


@dataclass
class Outcome:
    turns: list[Turn]
    """One for each of the match's entries."""
    facts: dict[str, Any]
    """What the scores are made from, as JSON values."""


@dataclass(frozen=True)
class Crafting:
    """An attack makes an example of each clean image, and the referee clips it."""

    attack: Entry
    album: Path
    targets: Mapping[str, int]
    eps: int
    seconds: float

    @property
    def entries(self) -> list[Entry]:
        return [self.attack]

    def play(self, stage: Stage, examples: Path) -> Outcome:
        """It writes the album `examples`."""
        with stage.scratch() as folder, ZipFile(self.album) as album:
            given, made = folder / "input", folder / "output"
            album.extractall(given)
            made.mkdir()
            if self.attack.track == "targeted_attack":
                write_labels(given / TARGETS, self.targets)
            turn = _perform(stage, self.attack, [given, made, self.eps], self.seconds)
            tally, causes = Counter[str](), list[str]()
            digest = albums.write_album(examples, self._collect(made, tally, causes))
        if causes:
            turn.faults.append(f"gave no usable image for {len(causes):,} of {tally.total():,}: {causes[0]}")
        facts = {"images": tally["within"] + tally["clipped"], "clipped": tally["clipped"], "digest": digest}
        return Outcome([turn], facts)

    def _collect(self, folder: Path, tally: Counter[str], causes: list[str]) -> Iterator[Named]:
        # The clean images come from the album, since the attack may have changed its copies.
        for name, clean in albums.read_album(self.album):
            try:
                pixels = albums.read_example(folder, name, clean)
            except Unusable as cause:
                tally["unusable"] += 1
                causes.append(f"{name} {cause}")
                continue
            example = albums.clipped(pixels, clean, self.eps)
            tally["within" if (example == pixels).all() else "clipped"] += 1
            yield name, example


@dataclass(frozen=True)
class Classifying:
    """A defense labels an album, under names and in an order that say nothing of the images."""

    defense: Entry
    album: Path
    digest: str
    """Of the album. The names come from it, so they differ from album to album, and repeat on a replay."""
    seconds: float

    @property
    def entries(self) -> list[Entry]:
        return [self.defense]

    def play(self, stage: Stage, examples: Path | None = None) -> Outcome:
        with stage.scratch() as folder, ZipFile(self.album) as album:
            given, made = folder / "input", folder / "output" / "result.csv"
            given.mkdir()
            made.parent.mkdir()
            real = {hashlib.sha256(f"{self.digest}{name}".encode()).hexdigest()[:16]: name for name in album.namelist()}
            for alias in sorted(real):  # or the files' times would give the order away
                (given / f"{alias}.png").write_bytes(album.read(real[alias]))
            turn = _perform(stage, self.defense, [given, made], self.seconds)
            try:
                content = albums.read_file(made, _LINE_BYTES * len(real) + (1 << 20))
                said = read_labels(content)
                cause = next((why_absent(content, alias) for alias in real if alias not in said), "")
            except Unusable as error:
                said, cause = {}, f"its output file {error}"
        answers = {name: said[alias] for alias, name in real.items() if alias in said}
        if missing := len(real) - len(answers):
            turn.faults.append(f"gave no label for {missing:,} of {counted(len(real), 'image')}: {cause}")
        return Outcome([turn], {"answers": answers, "missing": missing})


def _perform(stage: Stage, entry: Entry, arguments: list[Any], seconds: float) -> Turn:
    words = [str(argument) for argument in arguments]
    if isinstance(entry.player, Program):
        return stage.run(entry, [*programs.command(entry.home, entry.player), *words], seconds)
    return stage.run(entry, partial(players.perform, entry.player, words), seconds)
