"""What can enter a tournament."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from feint.core.errors import InputError

Location = str | os.PathLike[str]
Track = Literal["attack", "targeted_attack", "defense"]
TRACKS: tuple[Track, ...] = ("attack", "targeted_attack", "defense")


@dataclass(frozen=True)
class Defender:
    """A model in any form that `evaluate` takes, behind `defenses`, the first of which sees the image first."""

    model: Any
    defenses: Sequence[Any] = ()
    weights: Location | None = field(default=None, kw_only=True)
    bounds: tuple[float, float] | None = field(default=None, kw_only=True)
    mean: Sequence[float] | float | None = field(default=None, kw_only=True)
    std: Sequence[float] | float | None = field(default=None, kw_only=True)
    seed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        vars(self).update(
            model=_plain(self.model), weights=_plain(self.weights), defenses=[*map(_plain, _listed(self.defenses))]
        )

    def respelt(self, change: Callable[[str], str]) -> Self:
        """A copy with `change` applied to all that may name a file."""
        model, weights, *defenses = (
            change(part) if isinstance(part, str) else part for part in (self.model, self.weights, *self.defenses)
        )
        return replace(self, model=model, weights=weights, defenses=defenses)


@dataclass(frozen=True)
class Attacker:
    """An attack, and the `surrogates` to make its examples on: models in any form, or `Defender`s.

    `method` is an object such as `feint.attacks.PGD(steps=40)`, a name with `settings`, or a fitted attack's file.
    """

    method: Any
    surrogates: Sequence[Any] = ()
    targeted: bool = field(default=False, kw_only=True)
    settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    seed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        surrogates = [model if isinstance(model, Defender) else Defender(model) for model in _listed(self.surrogates)]
        vars(self).update(method=_plain(self.method), surrogates=surrogates)

    @property
    def file(self) -> str | None:
        """The file of a fitted method."""
        return self.method if isinstance(self.method, str) and self.method.endswith(".safetensors") else None

    def respelt(self, change: Callable[[str], str]) -> Self:
        """A copy with `change` applied to all that may name a file."""
        method = change(self.file) if self.file else self.method
        return replace(self, method=method, surrogates=[model.respelt(change) for model in self.surrogates])


@dataclass(frozen=True)
class Program:
    """A folder in the 2017 format."""

    entry_point: str


@dataclass(frozen=True)
class Entry:
    name: str
    track: Track
    player: Attacker | Defender | Program
    home: Path
    """The folder that it runs in, and that its paths start from."""

    def __str__(self) -> str:
        return f"{self.track.replace('_', ' ')} {self.name}"

    @classmethod
    def of(cls, name: str, player: Attacker | Defender, home: Path) -> Self:
        if isinstance(player, Defender):
            return cls(name, "defense", player, home)
        return cls(name, "targeted_attack" if player.targeted else "attack", player, home)

    def refusal(self, cause: object) -> InputError:
        return InputError(f"The {self}: {cause}")


def located(path: Location, home: Path = Path()) -> Path:
    return home / os.path.expanduser(path)  # noqa: PTH111  (Path's raises on ~nobody, and feint.io imports PyTorch)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def check_seed(seed: Any) -> None:
    if type(seed) is not int or seed < 0:
        raise InputError(f"The seed must be a whole number from 0 up, not {seed!r}.")
