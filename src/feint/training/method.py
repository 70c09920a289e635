"""What a training method is, and how methods combine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.norms import Linf
from feint.core.numbers import check_number
from feint.core.threat import Threat
from feint.training.batch import Batch, scaled
from feint.training.learner import Learner

Inner = Callable[[Batch], Tensor]


class Stage(IntEnum):
    """The order of combined methods, whatever order they were given in: for losses, from the outermost."""

    CROP = -1
    DATA = 0
    ATTACK = 1
    WEIGHTS = 2
    PENALTY = 3
    OBJECTIVE = 4


class Course(Protocol):
    """What `feint.train` shows a method of the run."""

    learner: Learner
    threat: Threat
    epochs: int
    steps: int
    """How many make an epoch."""

    def sample(self, count: int) -> Batch:
        """Up to `count` training samples, not augmented: the same in every process."""

    def fit(self, net: nn.Module, method: Method, epochs: int) -> None:
        """Train another module, such as a teacher, on the same data. A resumed run skips this: keep it in `state`."""


@dataclass(eq=False)
class Method:
    """Settings, and hooks that do nothing until they are overridden. Call it for a loss, and combine with `+`."""

    paper: ClassVar[str] = ""
    stage: ClassVar[Stage] = Stage.PENALTY
    roles: ClassVar[tuple[str, ...]] = ()
    """What only one method of a combination can supply, such as `attack` or `objective`."""
    partner: ClassVar[str | None] = None
    """The method that `feint.train` adds, such as `pgd`, if this one is given with none that stands alone."""
    needs_boxes: ClassVar[bool] = False
    certifies: ClassVar[bool] = False
    """Whether `feint.train` chooses the best epoch by certified accuracy."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own defaults for the fields of `Recipe`; and `length`, a multiple of the usual number of epochs."""
    clips: ClassVar[bool] = False
    """Whether it keeps inputs within the bounds even with no budget, and so would ruin normalised ones."""

    def __call__(
        self,
        net: Any,
        x: Tensor,
        y: Tensor,
        *,
        share: float = 1.0,
        ramp: float = 1.0,
        boxes: Tensor | None = None,
        index: Tensor | np.ndarray | None = None,
    ) -> Tensor:
        """The mean loss of a module or a `feint.Model` on a batch, ready for `backward`.

        `share` is how much of the training is done, and `ramp` how much of the budget to use. `index` is each
        row's position in the data, for the methods that ask for it.
        """
        batch = self.batch(net, x, y, share=share, ramp=ramp, boxes=boxes, index=index)
        return self.loss(self.transform(batch), cross_entropy)

    def __add__(self, other: Method) -> Combined:
        return Combined((*self.members, *other.members)) if isinstance(other, Method) else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_studied"}

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def members(self) -> tuple[Method, ...]:
        return (self,)

    @property
    def own_threat(self) -> Threat | None:
        """The threat that it was given, if any."""
        return next((m.threat for m in self.members if isinstance(m, Budgeted) and m.threat is not None), None)

    def transform(self, batch: Batch) -> Batch:
        """Change the samples, or add examples. All transforms run once a step, before any loss."""
        return batch

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        """The mean loss. `inner` is that of the later stages, and in the end the cross-entropy of `batch.logits`."""
        return inner(batch)

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        """The module to train: `net` with layers inserted, or an ensemble of it. `x` is a few inputs of `net`."""
        return net

    def start(self, course: Course) -> None:
        """Get ready, after `build`. A resumed run calls this too, and then `restore`."""

    def after_step(self, net: nn.Module) -> None:
        """The optimiser has taken a step."""

    def kept(self, net: nn.Module) -> nn.Module:
        """The module to validate and save after an epoch: `net`, or a copy with averaged weights."""
        return net

    def settled(self, share: float) -> bool:
        """Whether the model is by now one that may be kept as the best."""
        return True

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for the run to go on exactly."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back `state`, which is on the CPU. The module has its weights by now."""

    def batch(
        self,
        net: Any,
        x: Tensor,
        y: Tensor,
        *,
        share: float = 1.0,
        ramp: float = 1.0,
        boxes: Tensor | None = None,
        index: Tensor | np.ndarray | None = None,
    ) -> Batch:
        """A batch from the user's own loop. Its keys come from PyTorch's global generator."""
        threat = self.own_threat
        if threat is None and (lacking := [m for m in self.members if isinstance(m, Budgeted)]):
            name = type(lacking[0]).__name__
            raise InputError(f"{name} needs a threat, as in {name}(feint.Linf(8 / 255)).")
        threat = threat or Linf(0)
        owner, shape, learner = vars(self).get("_studied", (None, None, None))
        if owner is not net or shape != x.shape[1:] or learner.stale:
            with torch.inference_mode(False):
                learner = Learner.of(net, x.detach().clone(), threat)
            vars(self)["_studied"] = net, x.shape[1:], learner
        low, high = learner.model.bounds
        least, most = map(float, x.detach().aminmax())
        clipped = threat.eps or any(member.clips for member in self.members)
        if clipped and not low - 1e-5 * (high - low) <= least <= most <= high + 1e-5 * (high - low):
            raise InputError(
                f"The inputs run from {least:.4g} to {most:.4g}, outside the bounds {[low, high]}.\n"
                "Give them as they were before normalising, with feint.Model(net, mean=..., std=...), or set bounds."
            )
        keys = torch.randint(2**62, (len(x),), device="cpu").numpy().astype(np.uint64)
        y = y.to(x.dtype) if y.ndim == 2 and y.shape[1] > 1 else y.reshape(-1).long()
        positions = index.cpu().numpy() if isinstance(index, Tensor) else index
        return Batch(learner, x, y, keys, threat, share, ramp, index=positions, boxes=boxes)

    def require(self, name: str, least: float = 0, most: float = math.inf, *, whole: bool = False) -> None:
        """Refuse a setting that is not a number from `least` to `most`."""
        check_number(self, name, least, most, whole=whole)

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}


@dataclass(eq=False)
class Budgeted(Method):
    """A method that uses a budget. In `feint.train`, or combined with one that has a threat, it needs none."""

    threat: Threat | None = None

    def __post_init__(self) -> None:
        if self.threat is not None and not (isinstance(self.threat, Threat) and self.threat.eps is not None):
            raise InputError(f"A threat looks like feint.Linf(8 / 255), not {self.threat!r:.60}.")

    def budget(self, batch: Batch) -> Threat:
        """The threat for this step, after the warm-up."""
        return scaled(self.threat or batch.threat, batch.ramp)

    def require_norm(self, batch: Batch, norms: Sequence[str]) -> None:
        for threat in (self.threat or batch.threat).members:
            if threat.norm not in norms:
                raise InputError(f"{self.name} trains against one of {', '.join(norms)}, and not {threat.norm}.")


class Combined(Method):
    """Several methods as one."""

    def __init__(self, members: tuple[Method, ...]) -> None:
        self._members = tuple(sorted(members, key=lambda member: member.stage))
        holders: dict[str, Method] = {}
        for member in members:
            for role in member.roles:
                if role in holders:
                    raise InputError(f"{holders[role].name} and {member.name} each bring their own {role}. Keep one.")
                holders[role] = member

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.members))

    @property
    def name(self) -> str:
        return "+".join(member.name for member in self.members)

    @property
    def members(self) -> tuple[Method, ...]:
        return self._members

    def transform(self, batch: Batch) -> Batch:
        for member in self.members:
            batch = member.transform(batch)
        return batch

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        for member in reversed(self.members):
            inner = partial(member.loss, inner=inner)
        return inner(batch)

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        for member in self.members:
            net = member.build(net, x)
        return net

    def start(self, course: Course) -> None:
        for member in self.members:
            member.start(course)

    def after_step(self, net: nn.Module) -> None:
        for member in self.members:
            member.after_step(net)

    def kept(self, net: nn.Module) -> nn.Module:
        for member in self.members:
            net = member.kept(net)
        return net

    def settled(self, share: float) -> bool:
        return all(member.settled(share) for member in self.members)

    def state(self) -> dict[str, Tensor]:
        return {f"{at}.{key}": value for at, m in enumerate(self.members) for key, value in m.state().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for at, member in enumerate(self.members):
            member.restore(under(f"{at}.", state))


def cross_entropy(batch: Batch) -> Tensor:
    """The innermost loss."""
    return nn.functional.cross_entropy(batch.logits, batch.y)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
