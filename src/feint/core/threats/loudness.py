"""A limit on how loud a change to a clip of sound may be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

from feint.core.errors import InputError
from feint.core.kinds.base import KindThreat


@dataclass(frozen=True, init=False, repr=False)
class Loudness(KindThreat):
    """The peak of the change stays `db` decibels from the peak of the clip (Carlini and Wagner 2018).

    `Loudness(-25)` is 25 dB below it. With no budget, an attack looks for the quietest change. `eps`, and with it
    the distances of a result, is the ratio of the two peaks: 0.056 for -25 dB.
    """

    norm = "Loudness"
    form = "loudness:DB, such as loudness:-25, or loudness:-40,-30 for a curve, or loudness alone for the quietest"
    axis = "Peak of the change, relative to the clip's"

    def __init__(self, db: float | None = None, *, eps: float | None = None, levels: None = None) -> None:
        if levels is not None or (db is not None and eps is not None):
            raise InputError("Loudness takes one number, in decibels, such as Loudness(-25).")
        if db is not None and not (isinstance(db, Real) and -200 <= db < 0):
            raise InputError(f"A loudness is in decibels below the clip's peak, such as -25, and cannot be {db!r}.")
        super().__init__(eps if db is None else 10 ** (db / 20))

    @property
    def db(self) -> float | None:
        return None if self.eps is None else round(decibels(self.eps), 9)

    def __str__(self) -> str:
        return self.norm if self.db is None else f"{self.norm} {self.db:g} dB"

    def __repr__(self) -> str:
        return f"Loudness({'' if self.db is None else self.db})"

    @classmethod
    def parse(cls, text: str) -> list[Self]:
        parts = text.lower().replace("\N{MINUS SIGN}", "-").split(",")
        return [cls(float(part.strip().removesuffix("db"))) for part in parts] if text else [cls()]

    @classmethod
    def spell(cls, threats: Sequence[Self]) -> str | None:
        levels = [threat.db for threat in threats if threat.db is not None]
        text = ",".join(repr(db).removesuffix(".0") for db in levels)
        return text if all(-200 <= db < 0 for db in levels) and cls.parse(text) == list(threats) else None


def decibels(ratio: float) -> float:
    """A ratio of amplitudes in decibels."""
    return 20 * math.log10(ratio) if ratio else -math.inf
