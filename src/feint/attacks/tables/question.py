"""What an exact method is asked about one row, and what it answers."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass
class Question:
    """Is there a point within `radius` that meets the goal or, if that is infinite, which is the nearest?"""

    origin: np.ndarray
    label: int
    target: int
    """Or -1 for any other class."""
    radius: float
    meets: Callable[[np.ndarray], bool]
    """Asks the user's own model about a point."""
    deadline: float = math.inf

    @property
    def minimal(self) -> bool:
        return self.radius == math.inf

    @property
    def seconds(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def contests(self, classes: int) -> list[tuple[int, np.ndarray]]:
        """The ways to meet the goal: a class, and those that it must beat."""
        if self.target >= 0:
            return [(self.target, np.delete(np.arange(classes), self.target))]
        return [(rival, np.array([self.label])) for rival in range(classes) if rival != self.label]


@dataclass
class Answer:
    points: list[np.ndarray] = field(default_factory=list)
    """Candidates, each to be tried only if those before it fail."""
    proved: float = -math.inf
    """No point within this distance meets the goal."""
    method: str = ""


class Regions(Protocol):
    """A model whose input space falls into convex regions of one class each."""

    @property
    def exact(self) -> bool:
        """Whether it can `decide`."""

    def scores(self, points: np.ndarray) -> np.ndarray:
        """Scores that are highest for the class of each point's region, to check against the model's answers."""

    def decide(self, question: Question) -> Answer: ...

    def approximate(self, question: Question, rivals: np.ndarray, count: int) -> Answer:
        """The nearest point in the regions of `count` nearby points that meet the goal, such as `rivals`."""
