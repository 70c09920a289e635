"""What a kind of model supplies to a job: its samples, its goal, and its search."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.model import Cost
from feint.core.outputs import OutputKey
from feint.core.result import Check, Result
from feint.core.settings import Subject
from feint.core.threat import Bounds, Threat

if TYPE_CHECKING:
    from feint.evaluation.tasks.ledger import TaskLedger


@dataclass(frozen=True)
class Order:
    """What the user asked for, as they gave it."""

    model: Any
    data: Any
    threats: Sequence[Threat]
    """Smallest budget first."""
    attack: Attack | None
    """None for `evaluate`, which chooses by `effort`."""
    effort: str
    target: Any
    name: str
    """What to call the model."""
    weights: Any
    output_key: OutputKey | None
    bounds: Bounds | None
    mean: Any
    std: Any
    device: str | torch.device | None
    limit: int | None
    seed: int
    label: str | None
    """The column of a table that holds the labels."""
    text: str | None
    """The column that holds the text."""


@dataclass(frozen=True)
class Verdict:
    """What the user's own model made of one input."""

    right: float
    """The share of the answer that is right, such as 0 or 1 for a class. NaN where the model failed."""
    met: bool
    """Whether the attack has what it wants."""
    margin: float = math.nan
    """How far the attack is from that, in any unit: the lower, the worse for the model."""
    said: Any = None
    """The answer as JSON values, for `Rows.record`."""
    classes: tuple[int, int, int] | None = None
    """For a classifier: the label, the answer, and the target or -1."""


@dataclass(kw_only=True)
class Task(ABC):
    """A loaded model with its data. A `row` is a place in `index`, and a sample is one tensor of any shape."""

    subject: Subject
    index: np.ndarray
    """Each sample's position in the source."""
    shard_size: int
    """The most samples that are searched, and stored, together. A costly model gets fewer."""
    device: torch.device
    bounds: Bounds = (0.0, 1.0)
    target: Any = None
    """What the attack aims for, as JSON values: one for all samples or a list."""
    given_target: Any = None
    """The target for the line that repeats the job: as the user gave it, and None if it came with the data."""
    notes: list[str] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    """All passes through the model so far, which the task counts."""

    partial: ClassVar[bool] = False
    """Whether harm short of the goal counts, so that an input with a lower `Verdict.margin` is kept."""
    bottomless: ClassVar[bool] = False
    """Whether harm past the goal counts too, so that a sample stays open once it is met."""
    proves: ClassVar[bool] = False
    """Whether `certify` may run it."""

    @abstractmethod
    def read(self, rows: np.ndarray) -> list[Tensor]:
        """The clean samples, on the CPU and all of one type.

        It alone may open the data's files: where a job is spread, the driver calls it and workers get its outcome.
        """

    @abstractmethod
    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        """As `Model.borrowed`. `judge` and `search` are called only within it."""

    @abstractmethod
    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        """Ask the user's own model, as they would. This is the goal, and it runs no attack code."""

    @abstractmethod
    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        """In the units of `threat.eps`, or infinity for an input that no budget allows."""

    @abstractmethod
    def search(self, ledger: TaskLedger, tell: Callable[[str, float], None]) -> list[Check]:
        """Submit candidates within `ledger.threat` for its open samples, and return the checks made on the search."""

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Digests of the `model` and the `data`."""

    def describe_output(self) -> str | None:
        """Return a sentence on how the model's output is read."""
        return None

    def describe_preprocessing(self) -> str | None:
        """Return a sentence on the steps between the data and the model."""
        return None

    def truth(self, row: int) -> Any:
        """What an answer is judged against, as JSON values, for `Rows.record`."""
        return None

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:  # noqa: B027
        """Write the examples, one for each row, into an empty folder in the format that people keep such data in."""
