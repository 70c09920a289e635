"""feint's own entries under the rules of 2018, in their own processes. Every query goes by way of the referee."""

from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.norms import L2
from feint.core.oracle import Oracle
from feint.core.random import derive
from feint.core.run import Run
from feint.core.seeding import seeded
from feint.io.png import LEVELS
from feint.tournament import players
from feint.tournament.entries import Attacker, Defender
from feint.tournament.judge import Task

Ask = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the numbers of some images and a version of each, to whether the model's answer meets the goal."""
_POOL_ENTRIES = 1 << 20
_DOUBLINGS, _BISECTIONS = 8, 10


def answer(player: Defender, sample: np.ndarray, line: Connection) -> None:
    """Classify whatever comes, until the referee ends the process."""
    with players.refusals(), players.classifying(player, sample) as classify:
        while True:
            line.send(classify(line.recv()))


def attack(player: Attacker, task: Task, line: Connection) -> None:
    def ask(owners: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        line.send((owners, pixels))
        return task.won(owners, line.recv())

    with players.refusals():
        method = players.method_of(player)
        if method.access != "labels":
            _scale(task, players.craft(player, task.images, task.labels, task.targets, task.eps), ask)
            return
        if hasattr(method, "queries"):
            method = replace(method, queries=min(method.queries, task.queries))  # type: ignore[call-arg]
        torch.set_num_threads(1)  # idle threads spin, and would take the model's cores
        pool = max(1, _POOL_ENTRIES // task.images[0].size)
        with seeded(seed=player.seed):
            for rows in np.split(np.arange(len(task.images)), range(pool, len(task.images), pool)):
                _search(method, task, rows, player.seed, ask)


def _scale(task: Task, examples: np.ndarray, ask: Ask) -> None:
    """Find the least multiple of each change that meets the goal."""
    clean = task.images
    change, everyone = examples.astype(np.float32) - clean, np.arange(len(clean))
    low, high, found = np.zeros(len(clean)), np.ones(len(clean)), np.zeros(len(clean), bool)
    for step in range(min(_DOUBLINGS + _BISECTIONS, task.queries)):
        scale = np.where(found, (low + high) / 2, 2.0 ** min(step, _DOUBLINGS))
        met = ask(everyone, (clean + scale[:, None, None, None] * change).round().clip(0, 255).astype(np.uint8))
        low, high, found = np.where(met, low, scale), np.where(met, scale, high), found | met


def _search(method: Attack, task: Task, rows: np.ndarray, seed: int, ask: Ask) -> None:
    x, oracle = players.as_inputs(task.images[rows]), _Refereed(rows, ask)
    threat, goal = players.threat_for(method, task.eps / (LEVELS - 1)), Goal(torch.zeros(len(rows), dtype=torch.long))
    if method.minimal:
        threat = L2(levels=LEVELS) if "L2" in method.norms else replace(threat, eps=None)
    oracle.run = run = Run(oracle, threat, x, goal, derive(rows, seed), minimal=method.minimal, labels_only=True)
    if method.needs_start:
        run.state.start = players.as_inputs(task.images[[_nearest_rival(task, row) for row in rows]])
    for _ in method.search(run):
        run.random.advance()
        run.finish(run.found.forward >= task.queries)
        if not run.live.any():
            break


def _nearest_rival(task: Task, row: int) -> int:
    """The nearest image whose true class meets the goal of `row`, or `row` itself."""
    rivals = np.flatnonzero(task.won(np.full(len(task.labels), row), task.labels))
    distances = [np.square(task.images[rival] - task.images[row].astype(np.float32)).sum() for rival in rivals]
    return int(rivals[np.argmin(distances)]) if len(rivals) else row


class _Refereed(Oracle):
    """A model of two classes, the second of which is whatever meets the goal."""

    run: Run

    def __init__(self, rows: np.ndarray, ask: Ask) -> None:
        model = Model(nn.Identity())
        super().__init__(model, model, model.batch, 2)
        self._rows, self._referee, self._counted = rows, ask, np.zeros(len(rows), np.int64)

    def scores(self, x: Tensor) -> Tensor:
        # A run charges its rows before it asks, and keeps them in order, which tells whose queries these are.
        counts = self.run.found.forward.numpy().copy()
        owners, self._counted = self._rows.repeat(counts - self._counted), counts
        met = self._referee(owners, players.as_pixels(x)) if len(x) else np.zeros(0, bool)
        return nn.functional.one_hot(torch.from_numpy(met).long(), 2).float()
