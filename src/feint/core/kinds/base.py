"""What a kind of model says about its own results and threats."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from feint.core.settings import Subject
from feint.core.statistics import mean_interval
from feint.core.threat import Composite

if TYPE_CHECKING:
    from feint.core.result import Result


class Measure(NamedTuple):
    """A figure that a field uses in place of accuracy, such as mAP."""

    clean: float
    """NaN where it has no meaning without an attack."""
    attacked: list[float]
    """One for each budget."""
    show: Callable[[float], str] = "{:.4g}".format
    each: np.ndarray | None = None
    """Where it is a mean over samples and more is better, their values: a column for clean, and one for each budget."""

    @property
    def intervals(self) -> list[tuple[float, float]] | None:
        """The 95% intervals of the columns of `each`."""
        return None if self.each is None or len(self.each) < 2 else [mean_interval(column) for column in self.each.T]


class KindThreat(Composite):
    """A threat that only one kind of model is under. Those that differ in `eps` alone make a curve."""

    form: ClassVar[str]
    """How the command line spells it, for messages."""
    axis: ClassVar[str] = ""
    """What the budget measures, for the axis of a chart."""

    @classmethod
    @abstractmethod
    def parse(cls, text: str) -> list[Self]:
        """One for each budget, from what follows the colon in `--threat NAME:TEXT`. Bad text is a ValueError."""

    @classmethod
    @abstractmethod
    def spell(cls, threats: Sequence[Self]) -> str | None:
        """The text that `parse` turns into `threats`, if there is one."""


class Kind:
    """How results read. This base is for classifiers of arrays, and the other kinds change what differs."""

    threats: ClassVar[tuple[type[KindThreat], ...]] = ()
    sample: ClassVar[str] = "sample"
    """What one row is called."""
    classifies: ClassVar[bool] = True
    """Whether an answer is a class. If not, `measures` take the place of the accuracies, and `verdict` is needed."""

    def measures(self, result: Result) -> dict[str, Measure]:
        """By name, the main one first. They come from `result.rows.record`."""
        return {}

    def verdict(self, result: Result) -> str | None:
        """The result in a sentence, if the one about accuracy does not suit."""
        return None

    def caveat(self, result: Result) -> str | None:
        """What the figures do not show, likewise."""
        return None

    def columns(self, result: Result) -> dict[str, list[Any]]:
        """What it adds to the table of samples."""
        return {}

    def as_given(self, examples: list[Tensor], subject: Subject) -> Any:
        """The examples in the form that users hold such inputs in."""
        return examples
