"""The arguments that jobs share, and how a result records them."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from feint import io
from feint.core.attack import Attack
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.outputs import OutputKey
from feint.core.settings import Settings, Subject
from feint.core.threat import Bounds, Threat
from feint.defenses import binding
from feint.evaluation.command import command
from feint.evaluation.spread.place import Place
from feint.io import targets
from feint.io.card import Size
from feint.io.paths import spec_of
from feint.io.wrappers import unwrapped

Location = str | os.PathLike[str]
Numbers = Sequence[float] | float


@dataclass(frozen=True)
class Arguments:
    """Those of `evaluate`, `attack` and `certify`. `device` is where this process loads the model."""

    model: Any
    data: Any
    weights: Location | None
    bounds: Bounds | None
    mean: Numbers | None
    std: Numbers | None
    device: str | torch.device | None
    limit: int | None
    seed: int
    out: Location | None
    defenses: Sequence[Location] = ()
    fit_data: Any = field(default=None, kw_only=True)
    label: str | None = field(default=None, kw_only=True)
    text: str | None = field(default=None, kw_only=True)
    weights_key: str | None = field(default=None, kw_only=True)
    output_key: OutputKey | None = field(default=None, kw_only=True)
    resize: int | Size | None = field(default=None, kw_only=True)
    crop: int | Size | None = field(default=None, kw_only=True)
    place: Place = field(default=Place(), kw_only=True)
    shards: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.shards is not None and (not isinstance(self.shards, Integral) or self.shards < 1):
            raise InputError(f"shards must be a whole number from 1 up, not {self.shards!r}.")

    def load_model_and_data(self) -> tuple[Model, Data]:
        names = ("weights", "weights_key", "output_key", "bounds", "mean", "std", "resize", "crop", "device")
        with torch.inference_mode(False):
            loaded = io.load_model(self.model, **{name: getattr(self, name) for name in names})
        return binding.prepare(loaded, binding.named(self.defenses), self.data, self.limit, self.seed, self.device)

    def _settings(
        self, model: Model, data: Data, target: targets.Target | None
    ) -> tuple[Settings, int | list[int] | None]:
        """The settings that all jobs share, and the targets for the whole source."""
        aims = None if target is None else targets.resolve(target, data, model.classes, self.limit is not None)
        chosen = None if aims is None else (aims[data.index] if aims.ndim else aims).tolist()
        settings = replace(self._shared(model.bounds, model.mean, model.std, model.device), target=chosen)
        return settings, None if aims is None else aims.tolist()

    def _shared(self, bounds: Bounds, mean: Any, std: Any, device: torch.device) -> Settings:
        return Settings(
            model=spec_of(self.model),
            data=spec_of(self.data),
            weights=spec_of(self.weights),
            bounds=list(bounds),
            mean=listed(mean),
            std=listed(std),
            device=str(self.place if self.place.spread and self.place.devices else device),
            limit=None if self.limit is None else int(self.limit),
            seed=int(self.seed),
            defenses=binding.named(self.defenses) or None,
            label=self.label,
            text=self.text,
            weights_key=plain(self.weights_key),
            output_key=plain(self.output_key),
            resize=_size_to_json(self.resize),
            crop=_size_to_json(self.crop),
        )

    def _command(
        self,
        threats: Sequence[Threat],
        attack: Attack | None,
        target: Any,
        settings: Settings,
        surrogates: Sequence[str | None] = (),
    ) -> str:
        options = {
            "method": settings.proof,
            "prove": settings.prove,
            "real_arithmetic": settings.arithmetic == "real" or None,
            **(settings.smoothing or {}),
            "effort": settings.effort,
            "suite": settings.suite,
            "target": target,
            "label": settings.label,
            "text": settings.text,
            "seed": settings.seed,
            "limit": settings.limit,
            "shards": self.shards,
            "fit_data": None if self.fit_data is None else spec_of(self.fit_data) or ...,
            "weights": settings.weights,
            "weights_key": settings.weights_key,
            "output_key": settings.output_key,
            "resize": settings.resize,
            "crop": settings.crop,
            "defenses": settings.defenses,
            "surrogates": list(surrogates) or None,
            "bounds": None if self.bounds is None else settings.bounds,
            "mean": None if self.mean is None else settings.mean,
            "std": None if self.std is None else settings.std,
            "device": None if self.device is None else settings.device,
            # The folder itself would hand back the finished run.
            "out": None if self.out is None else os.path.normpath(self.out) + "-again",
        }
        return command(settings.model, settings.data, threats, attack, options)

    @property
    def _name(self) -> str:
        net = unwrapped(self.model.net) if isinstance(self.model, Model) else self.model
        return PurePath(spec_of(net) or getattr(net, "__name__", type(net).__name__)).name

    def _subject(self, model: Model, data: Data) -> Subject:
        setup = io.describe_setup(model, data)
        return Subject(
            self._name,
            model.classes,
            data.labels is not None,
            data.class_names,
            data.names,
            model.reject,
            output=setup["output"],
            preprocessing=setup["preprocessing"],
        )


def _size_to_json(size: int | Size | None) -> int | list[int] | None:
    return size if size is None or isinstance(size, int) else list(size)


def listed(values: Numbers | Tensor | None) -> list[float] | None:
    return None if values is None else torch.as_tensor(values, dtype=torch.float64).reshape(-1).tolist()


def plain(value: Any) -> Any:
    """A hyperparameter as a JSON value that comes back equal."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    return repr(value)
