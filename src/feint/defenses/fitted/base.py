"""Fitting, saving and loading a defense that learns."""

import copy
import math
import os
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from feint import io
from feint.attacks import PGD
from feint.core.errors import InputError
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.saved import Saved
from feint.core.threat import Bounds, Threat
from feint.defenses.base import Defense, Detector
from feint.defenses.binding import prepare
from feint.defenses.fitted.identity import matches, signature_of
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole
from feint.defenses.stack import Classifier
from feint.io.card import Size
from feint.io.models import Moments
from feint.io.paths import at_home
from feint.twin.sealed import sealed


class Fitted(Defense):
    """A defense that must be fitted to a model and its data before it is used."""

    needs_threat: ClassVar[bool] = True
    """Whether fitting attacks the model."""
    any_model: ClassVar[bool] = False
    """Whether what it learns is about the data alone, and so holds in front of any model."""

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[str, Any] = {}
        """What fitting found out, as JSON values: all that `_build` needs."""

    @lock_process_state()
    def fit(
        self,
        model: Any,
        data: Any,
        threat: Threat | None = None,
        *,
        epochs: int | None = None,
        held_out: Any = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        limit: int | None = None,
        weights: str | os.PathLike[str] | None = None,
        weights_key: str | None = None,
        output_key: OutputKey | None = None,
        resize: int | Size | None = None,
        crop: int | Size | None = None,
        bounds: Bounds | None = None,
        mean: Moments = None,
        std: Moments = None,
        progress: bool | Progress = False,
    ) -> Self:
        """Learn from `data`, and return this defense. A fit that fails leaves it as it was.

        Args:
            model: The classifier that it will guard, in any form that `evaluate` takes. It is not changed.
            data: Clean samples, in any form that `evaluate` takes. Of several splits, it takes the training data.
            threat: The budget of the attacks that it learns from, such as `feint.Linf(8 / 255)`.
            epochs: By default, enough to see a number of samples that suits the defense.
            held_out: Clean data to calibrate a detector on. By default, a part of `data` that it does not learn from.

        The other arguments are those of `evaluate`.
        """
        self._refuse(threat, epochs, held_out, seed)
        model = io.qualify_model_name(model, data, None if threat is None else threat.norm)
        loaded = io.load_model(
            model,
            weights=weights,
            weights_key=weights_key,
            output_key=output_key,
            resize=resize,
            crop=crop,
            bounds=bounds,
            mean=mean,
            std=std,
            device=device,
        )
        lessons = []
        for source, most, train in [(data, limit, True), *[(held_out, None, False)] * (held_out is not None)]:
            bound, samples = prepare(loaded, [], source, most, seed, device, train=train)
            order = np.random.default_rng(seed).permutation(len(samples))
            lessons.append(Lesson(bound, samples, order, threat, epochs, seed, lambda stage, share: None))
        if self.needs_threat and threat is not None:
            _refuse_any_input(threat, math.prod(lessons[0].shape), bound.bounds)
        with listening(progress) as listener:
            return self._take(lessons, listener)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `feint.defenses.load` and `--defense` read."""
        self.require_fitted()
        Saved(self.name, {"settings": self.settings, "facts": self.facts}, self.state_dict()).write(at_home(path))

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        # Only plain settings: a file must not be able to name code to run.
        defense = cls(**{name: saved.settings["settings"][name] for name in cls().settings})
        defense.facts = saved.settings["facts"]
        with torch.inference_mode(False):
            with torch.device("meta"):
                defense._build()
            tensors = {name: tensor.clone() for name, tensor in saved.tensors.items()}
            defense._keep({name: tensor for name, tensor in tensors.items() if name in cls._kept()})
            defense.load_state_dict(tensors, assign=True)
        if missing := sorted(cls._kept() - tensors.keys()):
            raise KeyError(missing[0])
        return defense.requires_grad_(False)

    @property
    def fitted(self) -> bool:
        return bool(self.facts)

    def transform(self, x: Tensor, model: Classifier) -> Tensor:
        return super().transform(sealed(x, lambda x: self._check_model(x, model)), model)

    def __call__(self, x: Tensor) -> Tensor:
        self._check_shape(x)
        return super().__call__(x.float()).to(x.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """It follows a model to another device, but stays in the precision that it was fitted and calibrated in."""

        def moved(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(moved, recurse)

    def _build(self) -> None:
        """Make the networks, from the settings and `facts` alone."""

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        """Add to `facts`, build the networks and fit them."""
        raise NotImplementedError

    def _keep(self, tensors: dict[str, Tensor]) -> None:
        """Store what was measured. Each name is annotated as a `Tensor` on the class."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().contiguous())

    @classmethod
    def _kept(cls) -> set[str]:
        annotations = (item for base in cls.__mro__ for item in getattr(base, "__annotations__", {}).items())
        return {name for name, kind in annotations if kind is Tensor}

    def _take(self, lessons: list[Lesson], progress: Progress) -> Self:
        lesson, *held_out = lessons
        lesson.progress, device = progress, lesson.model.device
        if held_out and held_out[0].shape != lesson.shape:
            raise InputError(f"The held-out samples are shaped {held_out[0].shape}, and the others {lesson.shape}.")
        with lesson.model.borrowed(lesson.seed):
            draft = copy.deepcopy(self).to(device)
            signature = [] if self.any_model else signature_of(lesson.classifier, lesson.shape, device)
            draft.facts = {"shape": list(lesson.shape), "classes": lesson.classes, "signature": signature}
            draft._learn(lesson, held_out[0] if held_out else None)
        vars(self).update(vars(draft.requires_grad_(False).eval()))
        progress("Done", 1.0)
        return self

    def _refuse(self, threat: Threat | None, epochs: int | None, held_out: Any, seed: int) -> None:
        if self.needs_threat and not (isinstance(threat, Threat) and threat.eps and threat.norm in PGD.norms):
            raise InputError(
                f"Fitting {self.name} takes one budget above 0 in Linf, L2 or L1, such as feint.Linf(8 / 255) "
                "or --eps 8/255."
            )
        if held_out is not None and not isinstance(self, Detector):
            raise InputError(f"{self.name} is not a detector, so it has no use for held-out data.")
        if epochs is not None:
            whole(self, "epochs", epochs, 1)
        whole(self, "seed", seed, 0)

    def _check_shape(self, x: Tensor) -> None:
        self.require_fitted()
        if list(x.shape[1:]) != self.facts["shape"]:
            raise InputError(
                f"{self.name} was fitted on inputs shaped {tuple(self.facts['shape'])}, not {tuple(x.shape[1:])}. "
                "Fit it on this data."
            )

    def _check_model(self, x: Tensor, model: Classifier) -> Tensor:
        self._check_shape(x)
        if not matches(model, self.facts["signature"], self.facts["shape"], x.device):
            raise InputError(
                f"{self.name} was fitted for another model, or for other weights, bounds, mean or std. "
                "Fit it for this one."
            )
        return x


def _refuse_any_input(threat: Threat, entries: int, bounds: Bounds) -> None:
    if threat.radius >= threat.diameter(entries, bounds):
        raise InputError(
            f"A budget of {threat} allows any input, so there is nothing to learn. "
            f"If it counts grey levels, use {threat.radius * (bounds[1] - bounds[0]):g}/255."
        )
