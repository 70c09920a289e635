"""Digests that tell whether one of feint's own entries is still the one that played a stored match."""

from dataclasses import replace
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import feint
from feint import io
from feint.core.errors import InputError
from feint.defenses.registry import parse
from feint.io.fingerprint import fingerprint
from feint.tournament import references
from feint.tournament.entries import Attacker, Defender, Entry, Program, located
from feint.tournament.inventory import file_digest
from feint.tournament.stage import Stage


class _Unloadable(Exception):
    """With the log of the attempt."""


class Versions:
    """Entries often share models and weights. Each is read once, so ask `anew` if files may have changed."""

    def __init__(self, stage: Stage, seconds: float) -> None:
        self._stage, self._seconds = stage, seconds
        self._file_digest, self._loaded = cache(file_digest), dict[tuple[Path, bool, str], str]()
        self.unloadable: set[str] = set()
        """The entries whose own code failed."""

    def anew(self) -> Versions:
        return Versions(self._stage, self._seconds)

    def of(self, entry: Entry) -> str:
        """A digest of its settings, and of the weights and code that it loads.

        Paths play no part, and neither does the rest of a script. A hub's model counts by its name. Loading runs the
        entry's code, so it happens in a process of its own; an entry that fails there goes on to lose its matches.
        """
        player = entry.player
        assert not isinstance(player, Program)
        models = player.surrogates if isinstance(player, Attacker) else [player]
        files = [model.weights for model in models] + [player.file if isinstance(player, Attacker) else None]
        digests = {file: self._file(entry, file) for file in files if isinstance(file, str)}
        named = [(False, m.model) for m in models] + [(True, spec) for m in models for spec in m.defenses]
        for defends, spec in named:
            if isinstance(spec, str) and not references.is_remote(spec, entry.home):
                try:
                    digests[spec] = self._load(entry, defends, spec)
                except _Unloadable as error:
                    self.unloadable.add(str(entry))
                    return fingerprint(error.args[0])
        return fingerprint((feint.__version__, _in_order(player).respelt(lambda spec: digests.get(spec, spec))))

    def _file(self, entry: Entry, file: str) -> str:
        path = located(file, entry.home)
        if not path.is_file():
            raise entry.refusal(f"There is no file {path}. Check the path.")
        return self._file_digest(path)

    def _load(self, entry: Entry, defends: bool, spec: str) -> str:
        if (key := (entry.home, defends, spec)) not in self._loaded:
            with self._stage.start(entry, partial(_inspect, defends, spec), self._seconds) as process:
                try:
                    loaded = process.line.recv()
                except EOFError, ConnectionError:
                    raise _Unloadable(process.wait().log) from None
            if isinstance(loaded, InputError):
                raise entry.refusal(loaded)
            self._loaded[key] = loaded
        return self._loaded[key]


def _in_order(player: Attacker | Defender) -> Attacker | Defender:
    return replace(player, settings=dict(sorted(player.settings.items()))) if isinstance(player, Attacker) else player


def _inspect(defends: bool, spec: str, line: Connection) -> None:
    try:
        line.send(fingerprint((parse if defends else io.load_model)(spec)))
    except InputError as error:
        if error.__cause__ is not None:  # the entry's own code failed, which is no mistake in naming it
            raise
        line.send(error)
