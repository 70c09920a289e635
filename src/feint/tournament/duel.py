"""The match of 2018: an attack queries a model for labels, by way of the referee."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from feint.tournament import albums, querying
from feint.tournament.entries import Attacker, Defender, Entry
from feint.tournament.judge import Judge, Task
from feint.tournament.matches import Classifying, Crafting, Outcome
from feint.tournament.players import NO_ANSWER
from feint.tournament.stage import Process, Stage, Turn

_GRACE = 5.0


class _Down(Exception):
    """The model has stopped answering."""


@dataclass(frozen=True)
class Duel:
    """Like the matches of 2017, it holds all that it needs. Each side has `seconds` of its own."""

    attack: Entry
    defense: Entry
    album: Path
    labels: Mapping[str, int]
    targets: Mapping[str, int]
    queries: int
    eps: int
    seconds: float

    @property
    def entries(self) -> list[Entry]:
        return [self.attack, self.defense]

    def play(self, stage: Stage, examples: Path) -> Outcome:
        """It writes the album `examples`: the nearest image that met the goal, for each that has one."""
        names, images = zip(*albums.read_album(self.album), strict=True)
        labels, targets = (np.array([column[name] for name in names]) for column in (self.labels, self.targets))
        targeted = self.attack.track == "targeted_attack"
        task = Task(np.stack(images), labels, targets if targeted else None, self.queries, self.eps)
        attack, defense, clean = Turn(), Turn(), {}
        with self._model(stage, task, defense) as classify, suppress(_Down):
            judge = Judge(task, classify)
            clean = dict(zip(names, judge.open().tolist(), strict=True))
            if isinstance(self.attack.player, Attacker):
                self._interview(stage, partial(querying.attack, self.attack.player, task), judge, attack)
            else:
                self._hand_in(stage, list(names), judge, attack)
        if judge.refused:
            attack.faults.append(f"went past its {self.queries:,} queries an image, and had {judge.refused:,} refused")
        albums.write_album(examples, ((names[row], judge.examples[row]) for row in np.flatnonzero(judge.found)))
        facts = {
            "answers": clean,
            "answered": not defense.faults,
            "distances": judge.distances.tolist(),
            "wrong_distances": judge.wrong_distances.tolist(),
            "farthest": judge.farthest.tolist(),
            "queries": judge.asked.tolist(),
        }
        return Outcome([attack, defense], facts)

    def _interview(self, stage: Stage, work: Callable[..., None], judge: Judge, turn: Turn) -> None:
        with self._talking(stage, self.attack, work, turn) as talk:
            query = talk(None)
            while query is not None:
                if not judge.admits(*query):
                    turn.faults.append("asked about something that is not one of the images")
                    break
                query = talk(judge.ask(*query))

    def _hand_in(self, stage: Stage, names: list[str], judge: Judge, turn: Turn) -> None:
        """A 2017 folder has no way to ask, so each image that it writes is one query."""
        with stage.scratch() as folder:
            album = folder / "examples.zip"
            (played,) = Crafting(self.attack, self.album, self.targets, self.eps, self.seconds).play(stage, album).turns
            vars(turn).update(vars(played))
            if made := dict(albums.read_album(album)):
                judge.ask(np.flatnonzero([name in made for name in names]), np.stack(list(made.values())))

    @contextmanager
    def _model(self, stage: Stage, task: Task, turn: Turn) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        if not isinstance(self.defense.player, Defender):
            yield partial(self._launch, stage, turn)
            return
        # Blank images, since the model needs only their shape to get ready.
        work = partial(querying.answer, self.defense.player, np.zeros_like(task.images[:2]))
        with self._talking(stage, self.defense, work, turn) as talk:

            def classify(pixels: np.ndarray) -> np.ndarray:
                if (answers := talk(pixels)) is None:
                    raise _Down
                return answers

            yield classify

    def _launch(self, stage: Stage, turn: Turn, pixels: np.ndarray) -> np.ndarray:
        """A 2017 folder starts anew for each batch of queries."""
        with stage.scratch() as folder:
            names, album = [f"{row}.png" for row in range(len(pixels))], folder / "queries.zip"
            digest = albums.write_album(album, zip(names, pixels, strict=True))
            outcome = Classifying(self.defense, album, digest, max(self.seconds - turn.seconds, 0)).play(stage)
        (played,) = outcome.turns
        turn.seconds, turn.log = turn.seconds + played.seconds, played.log
        if played.late:
            turn.run_out(self.seconds)
        elif not outcome.facts["answers"]:
            turn.faults = played.faults
        if turn.faults:
            raise _Down
        return np.array([max(outcome.facts["answers"].get(name, NO_ANSWER), NO_ANSWER) for name in names])

    @contextmanager
    def _talking(
        self, stage: Stage, entry: Entry, work: Callable[..., None], turn: Turn
    ) -> Iterator[Callable[..., Any]]:
        """A function that sends a message, if there is one, and returns the next: None once the entry has ended."""
        # The keeper's clock is only a backstop: it runs on while the other side thinks.
        with stage.start(entry, work, 3 * self.seconds + 60) as process:
            hung_up = False

            def talk(message: Any) -> Any:
                nonlocal hung_up
                reply = self._exchange(process, message, turn)
                hung_up = reply is None and not turn.late
                return reply

            try:
                yield talk
            finally:
                ended = process.stop(_GRACE * hung_up)
                turn.log = ended.log
                if hung_up:
                    turn.faults += ended.faults or ["stopped answering"] * (entry.track == "defense")

    def _exchange(self, process: Process, message: Any, turn: Turn) -> Any:
        started = time.monotonic()
        try:
            if message is not None:
                process.line.send(message)
            if process.hears(self.seconds - turn.seconds):
                return process.line.recv()
            turn.run_out(self.seconds)
        except EOFError, ConnectionError:
            pass
        finally:
            turn.seconds += time.monotonic() - started
        return None
