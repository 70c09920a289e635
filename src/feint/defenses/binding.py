"""Putting defenses in front of a model as users give it, and making the two ready for a job."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from feint import io
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Cost, Model
from feint.core.modes import evaluating
from feint.defenses.base import Defense
from feint.defenses.meetings import meetings
from feint.defenses.registry import parse
from feint.defenses.stack import Defended
from feint.defenses.survey import inner_rejection, rejects
from feint.io.card import Published, card_of

Spec = Defense | str | os.PathLike[str]
_COMPARED = 16


def defend(model: Any, *defenses: Spec) -> Defended:
    """`model` behind `defenses`, as a module. The input meets them in the order given.

    `model` is anything that `evaluate` takes; with a mean, std or bounds, give a `feint.Model`. A defense is an
    object, a name such as `"jpeg:75"`, or the file of a fitted one. The module shares the model's weights.
    """
    bare, inner = _peeled(io.load_model(model))
    return Defended(bare, [*map(_resolved, defenses), *inner])


@dataclass(eq=False)
class Guarded(Published):
    """A defended model in a job. Its `net` applies the mean and std itself, behind the defenses."""

    net: Defended
    bare: Model = field(kw_only=True)
    """The same model without them."""

    @contextmanager
    def borrowed(self, seed: int = 0) -> Iterator[None]:
        # The modules that a function calls are not among those of `net`.
        with evaluating(self.bare.net), super().borrowed(seed):
            yield

    def raw(self, x: Tensor) -> Tensor:
        self.cost.add_completed(Cost(len(x)))  # `net` reserves each query, since a defense may make several
        return self.net(x.clone())


def prepare(
    model: Model,
    defenses: Sequence[Spec],
    source: Any,
    limit: int | None,
    seed: int,
    device: str | torch.device | None,
    *,
    train: bool = False,
) -> tuple[Model, Data]:
    """As `io.prepare` for a loaded model, behind its own defenses and `defenses` in front of those."""
    model, inner = _peeled(model)
    stack = [*map(_resolved, defenses), *inner]
    for defense in stack:
        defense.require_fitted()
    with meetings() as met:
        bare, data = io.prepare(model, source, limit=limit, seed=seed, device=device, train=train)
    if bare.reject is None and any(map(rejects, met)):
        with torch.inference_mode(False):
            bare.reject = inner_rejection(bare, head := data.read(data.index[:_COMPARED]))
            bare = bare.bind(head[:4], bare.classes, bare.device)
        bare.cost = Cost()
    if not stack:
        return bare, data
    with torch.inference_mode(False):
        # The user's own defenses stay where they are.
        stack = [d if all(t.device == bare.device for t in Model(d).tensors()) else copy.deepcopy(d) for d in stack]
        net = Defended(bare, stack)
        net.defenses.to(bare.device)
        net.model.mean = net.model.std = None  # how these were written must not reach the run's fingerprint
        vars(net.model).pop("is_preprocessing_known", None)
        guarded = Guarded(net, bounds=bare.bounds, bare=bare)
        vars(guarded).update(card=card_of(bare), mean=bare.mean, std=bare.std, _refusal=bare._refusal)
        guarded = guarded.bind(data.read(data.index[:4]), bare.classes, bare.device)
    guarded.dtype, guarded.random = bare.dtype, any(defense.random for defense in stack)
    guarded.output = guarded.output if guarded.output == "scores" else bare.output
    guarded.cost = bare.cost = Cost()
    names = ", ".join(f"{defense.name}({defense.extra_repr()})" for defense in stack)
    return guarded, replace(data, notes=(*data.notes, f"The model is behind {names}."))


def named(defenses: Any) -> list[str]:
    """The defenses that a job was given, as the names and paths that its stored run can repeat."""
    specs = list(defenses) if isinstance(defenses, list | tuple) else [defenses]
    if not all(isinstance(spec, str | os.PathLike) for spec in specs):
        raise InputError("defenses= takes names such as 'jpeg:75', and files. For objects, use feint.defend.")
    return [os.fspath(spec) for spec in specs]


def _peeled(model: Model) -> tuple[Model, list[Defense]]:
    """The model without its defenses, and those. Bounds, mean and std that were put around them move inside."""
    if not isinstance(model.net, Defended):
        return model, []
    bounds = None if model.bounds == (0, 1) else model.bounds
    bare = io.load_model(model.net.model, bounds=bounds, mean=model.mean, std=model.std)
    bare.net = model.net.net
    if model.net.reject_column is None:
        bare.reject = model.reject
    return bare, [defense for defense, _ in model.net.stages()]


def _resolved(spec: Spec) -> Defense:
    if isinstance(spec, str | os.PathLike):
        return parse(spec)
    if not isinstance(spec, Defense):
        raise InputError(
            f"A defense looks like feint.defenses.JPEG(75) or 'jpeg:75', not {spec!r:.60}. "
            "For your own, subclass feint.defenses.Defense."
        )
    return spec
