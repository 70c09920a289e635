"""From what a user gave to a module that can be trained, and data that is split."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.seeding import seeded
from feint.core.threat import Threat
from feint.io.card import Published
from feint.io.fingerprint import fingerprint
from feint.io.wrappers import unwrapped, with_net
from feint.training.copies import copied
from feint.training.method import Method
from feint.training.recipe import Size
from feint.training.team import Team
from feint.twin.tape import LAYERS, Tape

_STUDIED_ROWS = 8


@dataclass(frozen=True)
class Material:
    """The module that a method built, ready to be trained."""

    model: Model
    """Not bound, and with nothing around it that suits only this data."""
    bound: Model
    inputs: Tensor
    """A few samples, as the module receives them."""
    rebuilt: bool
    """Whether the method changed the architecture."""

    @classmethod
    def build(cls, loaded: Model, bound: Model, data: Data, method: Method, team: Team, seed: int) -> Self:
        """It holds a copy of the module, so that a run that fails leaves the user's as it was."""
        head, net = data.read(data.index[:_STUDIED_ROWS]), _trainable(bound)
        team.follow(net.state_dict().values())
        began, layers = with_net(bound, net).bind(head), _layers(net)
        inputs = _inputs_of(began, head)
        with seeded(seed=seed):
            net = method.build(net, inputs).to(began.device)
        model, bound = with_net(loaded, net), with_net(bound, net).bind(head)
        for each in (model, bound):
            if isinstance(each, Published):
                each.card = replace(each.card, notes=())  # such as that it looks untrained
        return cls(model, bound, inputs, _layers(net) != layers)


def size_of(model: Model, x: Tensor) -> Size:
    """`model` is bound, and `x` is one sample."""
    with model.borrowed():
        layers = [call for call in Tape(model, x.to(model.device)).calls if call.name in LAYERS]
    multiplications = sum(call.output.numel() * call.argument(1, "weight").shape[1:].numel() for call in layers)
    return Size(sum(parameter.numel() for parameter in bare(model).parameters()), multiplications)


def bare(model: Model) -> Any:
    """The user's module, without what compiles it or spreads it over devices."""
    net = unwrapped(model.net)
    net = getattr(net, "_orig_mod", net)
    return net.module if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel) else net


def _trainable(model: Model) -> nn.Module:
    net = bare(model)
    if not isinstance(net, nn.Module) or not any(p.is_floating_point() for p in net.parameters()):
        raise InputError("Training needs a torch.nn.Module with parameters. Give one, or file.py:name.")
    net = copied(net)
    net.zero_grad()
    if not any(parameter.requires_grad for parameter in net.parameters()):
        for parameter in net.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return net.float() if model.dtype in (torch.float16, torch.bfloat16) else net


def _layers(net: nn.Module) -> list[Any]:
    return [(name, type(layer)) for name, layer in net.named_modules()] + [p.shape for p in net.parameters()]


def _inputs_of(model: Model, x: Tensor) -> Tensor:
    seen: list[Tensor] = []

    def note(inputs: Tensor) -> Tensor:
        seen.append(inputs)
        return inputs

    with_net(model, note).raw(x.to(model.device))
    return seen[0]


def split(data: Data, validation: int, seed: int) -> tuple[Data, Data]:
    """The samples to train on, and `validation` others, each in the order of the source."""
    order = np.random.default_rng([seed, 0, 2]).permutation(len(data))
    return part(data, np.sort(order[validation:])), part(data, np.sort(order[:validation]))


def part(data: Data, rows: np.ndarray) -> Data:
    assert data.labels is not None
    return replace(data, index=data.index[rows], labels=data.labels[rows], names=None)


def described(method: Method, boxes: Tensor | None) -> dict[str, Any]:
    """The settings of each member as JSON values, with a digest for any that is an object."""
    settings = {f"{m.name}.{name}": value for m in method.members for name, value in m.settings().items()}
    return {name: _plain(value) for name, value in (settings | {"boxes": boxes}).items()}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    return str(value) if isinstance(value, Threat | os.PathLike) else fingerprint(value)
