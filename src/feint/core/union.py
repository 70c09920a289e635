"""Several threats at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.threat import Bounds, Composite, Threat


@dataclass(frozen=True, init=False)
class Union(Composite):
    """The attacker picks any one of `members` for each sample (Tramèr and Boneh 2019).

    A distance is the share of a member's budget that a change takes, for the member where that is least.
    """

    norm = "Union"

    parts: tuple[Threat, ...] = ()

    def __init__(self, *members: Threat) -> None:
        if not members or not all(isinstance(member, Threat) and member.eps for member in members):
            raise InputError("A union takes threats with budgets above 0, such as Union(Linf(0.3), L2(2)).")
        if any(member.levels is not None for member in members):
            raise InputError("The members of a union cannot have a grid.")
        if any(member.digital is not member for member in members):
            raise InputError("The members of a union share one camera or none. Write Physical(Union(...)).")
        super().__init__(1.0)
        object.__setattr__(self, "parts", tuple(dict.fromkeys(part for m in members for part in m.members)))

    def __str__(self) -> str:
        return " or ".join(map(str, self.members))

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.parts

    def check(self, shape: Sequence[int]) -> None:
        for member in self.members:
            member.check(shape)

    def size(self, change: Tensor) -> Tensor:  # type: ignore[override]
        return torch.stack([member.size(change) / member.radius for member in self.members]).amin(0)

    def diameter(self, entries: int, bounds: Bounds) -> float:  # type: ignore[override]
        return min(member.diameter(entries, bounds) / member.radius for member in self.members)

    def settle(self, x: Tensor, origin: Tensor, bounds: Bounds) -> Tensor:
        settled = torch.stack([member.settle(x, origin, bounds) for member in self.members])
        least_moved = (settled - x).flatten(2).square().sum(2).argmin(0)
        return settled[least_moved, torch.arange(len(x), device=x.device)]
