"""Several surrogates as one model."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from feint.attacks.transfer.surrogates import Surrogate
from feint.core.layers import watching
from feint.core.once import once
from feint.core.oracle import Oracle
from feint.core.threat import Threat
from feint.twin.soft import Softness
from feint.twin.views import Views


class Member:
    """A surrogate that has been studied on the inputs `x`. `layer` is one that the attack reads."""

    def __init__(
        self, surrogate: Surrogate, x: Tensor, threat: Threat, tuning: dict[str, Any] | None, layer: str | None = None
    ) -> None:
        self.name, self.model, self.adapter = surrogate.name, surrogate.model, surrogate.adapter
        self._threat, self._layer = self.adapter.threat(threat), layer
        with self.model.borrowed(), watching(self.model.net, layer):
            self.views = Views(self.model, self.adapter(x), self._threat, tuning)

    def oracle(self, low_precision: bool) -> Oracle:
        with self.model.borrowed(), watching(self.model.net, self._layer):
            return self.views.rough if low_precision else self.views.precise

    @cached_property
    @once
    def softness(self) -> Softness:
        """The dial of its soft backward pass, calibrated on first use."""
        self.views.soften_for(self._threat, self.views.rough)
        return self.views.softness


class Ensemble:
    """The mean logits of the members that are `active` (Liu et al. 2017, fused as by Dong et al. 2018)."""

    def __init__(self, members: Sequence[Member], low_precision: bool) -> None:
        self.members = members
        self.active: Sequence[int] = range(len(members))
        self._oracles = oracles = [member.oracle(low_precision) for member in members]
        rejects = {member.model.reject for member in members}
        self.reject = rejects.pop() if len(rejects) == 1 else None
        """The column with which all the members decline an input, if they share one."""
        # A search takes its bounds from the oracle's model, and runs on the job's inputs, not on a member's.
        model = copy.copy(members[0].model)
        model.bounds = members[0].adapter.input_bounds or model.bounds
        self.oracle = Oracle(
            model,
            self,
            min(oracle.batch for oracle in oracles),
            min(oracle.columns for oracle in oracles),
            max(oracle.tolerance for oracle in oracles),
            max(oracle.draws for oracle in oracles),
        )

    def __len__(self) -> int:
        return len(self.members)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            self.oracle.model.cost.backward += (len(self.active) - 1) * len(x)  # the oracle counts one
        scores = [self._oracles[at].forward(self.members[at].adapter(x)) for at in self.active]
        first, *rest = (part[:, : self.oracle.columns] for part in scores)
        return sum(rest, first) / len(scores) if rest else first

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """As `Model.borrowed`, for every member."""
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.model.borrowed(seed))
            yield

    @contextmanager
    def asking(self, subset: Sequence[int], softness: float) -> Iterator[None]:
        """While open, only these members answer, with a backward pass of this softness."""
        dials = [self.members[at].softness for at in subset] if softness else []
        self.active = subset
        for dial in dials:
            dial.value = softness
        try:
            yield
        finally:
            self.active = range(len(self))
            for dial in dials:
                dial.value = 0.0
