"""The files and hubs that feint's own entries name."""

import re
from collections.abc import Iterable
from pathlib import Path

from feint.tournament.entries import Attacker, Defender, Entry, Program, located

_LIBRARIES = {"timm": "timm.data", "torchvision": "torchvision", "hf": "transformers"}
_HUB = re.compile(rf"(?:^|[:,])\s*({'|'.join(_LIBRARIES)}):")


def specs(player: Attacker | Defender) -> list[str]:
    """Its models, weights, defenses and fitted method, where they are given as text."""
    found: list[str] = []

    def note(spec: str) -> str:
        found.append(spec)
        return spec

    player.respelt(note)
    return found


def paths(spec: str, home: Path) -> list[str]:
    """The parts of `spec` that are files or folders: all of it, a script before its colon, or a defense's arguments."""
    arguments = [] if _HUB.match(spec) else [word.rpartition("=")[2] for word in spec.partition(":")[2].split(",")]
    found = [_path(spec, home), *(_path(word.strip(), home) for word in arguments)]
    return [path for path in (found[:1] if found[0] else found) if path]


def is_remote(spec: str, home: Path) -> bool:
    """Whether all that it loads comes from a hub."""
    return bool(_HUB.search(spec)) and not paths(spec, home)


def libraries(entries: Iterable[Entry]) -> list[str]:
    """The modules that these entries would each have to import."""
    own = [entry.player for entry in entries if not isinstance(entry.player, Program)]
    hubs = {hub for player in own for spec in specs(player) for hub in _HUB.findall(spec)}
    ours = ["feint.tournament.querying", "feint.tournament.versions"]
    return [*ours, *(_LIBRARIES[hub] for hub in sorted(hubs))] if own else []


def _path(word: str, home: Path) -> str | None:
    script = word.rpartition(":")[0]
    word = script if script.endswith(".py") else word
    return word if word and located(word, home).exists() else None
