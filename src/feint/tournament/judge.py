"""The rules of the 2018 Adversarial Vision Challenge for one attack against one model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

REFUSED = -3
"""The answer to a query past the limit."""


@dataclass(frozen=True)
class Task:
    """What an attack is told."""

    images: np.ndarray
    labels: np.ndarray
    targets: np.ndarray | None
    queries: int
    """For each image."""
    eps: int
    """The grey levels for an attack that needs a budget to set out with. They limit nothing."""

    def won(self, owners: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Whether each answer meets the goal for the image that it is about."""
        if self.targets is None:
            return (answers != self.labels[owners]) & (answers != REFUSED)
        return answers == self.targets[owners]


class Judge:
    """Counts each image's queries, and keeps the nearest of them that met the goal.

    So an attack hands nothing in, and a random model cannot take back an answer.
    """

    def __init__(self, task: Task, classify: Callable[[np.ndarray], np.ndarray]) -> None:
        self._task, self._classify = task, classify
        self.asked, self.refused = np.zeros(len(task.images), np.int64), 0
        self.examples = task.images.copy()
        self._to_goal = np.array([np.square(np.maximum(x, 255 - x), dtype=np.int64).sum() for x in task.images])
        self._to_wrong, self.farthest = self._to_goal.copy(), self.distances
        self.found = np.zeros(len(task.images), bool)

    @property
    def distances(self) -> np.ndarray:
        """In L2, on the scale from 0 to 1. Where nothing met the goal, that to the farthest image."""
        return np.sqrt(self._to_goal) / 255

    @property
    def wrong_distances(self) -> np.ndarray:
        """Likewise for any wrong answer, which a targeted attack may come upon nearer than its target."""
        return np.sqrt(self._to_wrong) / 255

    def open(self) -> np.ndarray:
        """The answers for the clean images, which cost no query. Where they meet the goal, the distance is 0."""
        return self._answers(np.arange(len(self.asked)), self._task.images)

    def admits(self, owners: np.ndarray, pixels: np.ndarray) -> bool:
        """Whether a query is fit to ask. One that is not must cost the attack, and not the model."""
        return pixels.dtype == np.uint8 and pixels.shape == (len(owners), *self.examples.shape[1:])

    def ask(self, owners: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """The model's answers for these versions of the images `owners`, which may repeat."""
        order = np.argsort(owners, kind="stable")
        earlier = np.empty_like(order)
        earlier[order] = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
        allowed = self.asked[owners] + earlier < self._task.queries
        self.asked += np.bincount(owners[allowed], minlength=len(self.asked))
        self.refused += int((~allowed).sum())
        answers = np.full(len(owners), REFUSED)
        if allowed.any():
            answers[allowed] = self._answers(owners[allowed], pixels if allowed.all() else pixels[allowed])
        return answers

    def _answers(self, owners: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        task, answers = self._task, self._classify(pixels)
        wrong, won = answers != task.labels[owners], task.won(owners, answers)
        rows = np.flatnonzero(wrong | won)
        owners, wrong, won = owners[rows], wrong[rows], won[rows]
        change = np.subtract(pixels[rows], task.images[owners], dtype=np.int16).reshape(len(rows), pixels[0].size)
        squares = np.einsum("ij,ij->i", change, change, dtype=np.int64)
        np.minimum.at(self._to_wrong, owners[wrong], squares[wrong])
        np.minimum.at(self._to_goal, owners[won], squares[won])
        nearest = won & (squares == self._to_goal[owners])
        self.examples[owners[nearest]], self.found[owners[nearest]] = pixels[rows[nearest]], True
        return answers
