"""What a study declares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from numbers import Integral
from typing import ClassVar

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.masks import Ball
from feint.core.norms import Linf
from feint.core.threat import Threat
from feint.report.findings import Findings
from feint.studies.bench import Bench


@dataclass(frozen=True)
class Study(ABC):
    """Settings, and an experiment. Where `threat` has no budget, the study picks one that suits the model."""

    threat: Threat = Linf()  # noqa: RUF009

    title: ClassVar[str]
    norms: ClassVar[tuple[str, ...]] = ("Linf", "L2", "L1")
    samples: ClassVar[int] = 200
    """How many it takes if there is no limit."""
    selective: ClassVar[bool] = False
    """Whether it takes them from all of the data by itself."""
    comparative: ClassVar[bool] = False
    """Whether it has a use for other models."""

    def __post_init__(self) -> None:
        threat, name = self.threat, f"The {self.name} study"
        if not isinstance(threat, Ball) or threat.norm not in self.norms or threat.mask or threat.levels:
            raise InputError(f"{name} takes one plain threat in {' or '.join(self.norms)}, not {threat!s:.60}.")
        if threat.eps == 0:
            raise InputError(f"{name} needs a budget above 0. Leave it out to have one picked.")
        for field in fields(self):
            value, kind = getattr(self, field.name), field.type
            if kind is int and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
                raise InputError(f"{name}'s {field.name} must be a whole number from 1 up, not {value!r:.60}.")
            if kind in (bool, Attack) and not isinstance(value, kind):
                raise InputError(f"{name}'s {field.name} must be such as {field.default!r}, not {value!r:.60}.")

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def run(self, bench: Bench) -> Findings:
        """Do the experiment. The title, the notes and the warnings come from `bench`."""
