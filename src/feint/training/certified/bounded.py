"""Training on interval and linear bounds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.threat import Threat
from feint.proofs.classifier import margins, region_of, supports
from feint.proofs.graph import Graph
from feint.proofs.region import Box
from feint.training.ascent import Ascent
from feint.training.batch import Batch
from feint.training.certified.live import in_bfloat16, live_graph
from feint.training.certified.proved import Proved
from feint.training.certified.sparse import silence, start_sparse, stretch_step, weights_of
from feint.training.method import Inner


@dataclass(eq=False)
class IBP(Proved):
    """Train on interval bounds (Gowal et al. 2019).

    The paper inflates the budget by 1.1 to 1.33, and ends with `ordinary=0.5`; 0 certifies more (Zhang et al. 2020).
    Two things are not in the paper, and shorten training several times: an untrained model starts sparse, and
    each weight's step grows with its size, by `growth`. With 0, steps are the optimiser's own. Over the warm-up,
    a penalty keeps units from dying, as the balance of ReLUs does in Shi et al. 2021.
    """

    paper = "Gowal et al. 2019"
    defaults: ClassVar[Mapping[str, Any]] = {"length": 1.25, "rate": 1.5e-3, "warm_up": 0.4, "augment": "none"}

    inflation: float = 1.15
    growth: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("growth")
        self._before: dict[str, Tensor] = {}

    def check(self, threat: Threat) -> None:
        if not supports(threat):
            raise InputError(f"{self.name} needs a budget that bounds cover, such as Linf 0.3, and not {threat}.")

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        start_sparse(net, x)
        return net

    def transform(self, batch: Batch) -> Batch:
        self._before = weights_of(batch.net) if self.growth else {}
        return batch

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        return (silence(batch) if batch.ramp < 1 else 0) + super().loss(batch, inner)

    def after_step(self, net: nn.Module) -> None:
        stretch_step(net, self._before, self.growth)
        self._before = {}

    def leads(self, batch: Batch, threat: Threat) -> Tensor:
        graph, mixed = live_graph(batch), batch.learner.mixed
        regions = [region_of(graph, member, batch.x, batch.bounds) for member in threat.members]
        with torch.autocast(batch.x.device.type, torch.bfloat16, enabled=mixed):
            lean = in_bfloat16(graph) if mixed else graph
            return reduce(torch.minimum, (self._bounds(lean, region, batch) for region in regions)).to(graph.dtype)

    def _bounds(self, graph: Graph, region: Box, batch: Batch) -> Tensor:
        return margins(graph, region, batch.classes, "ibp", rounding=False)


@dataclass(eq=False)
class CROWNIBP(IBP):
    """Train on linear bounds that give way to intervals as the budget grows (Zhang et al. 2020).

    Their share falls from 1 to `linear` over the warm-up. The paper ends at 0, and at 1 for its smallest budget.
    While they have a share, a step costs about as many times more as there are classes.
    """

    paper = "Zhang et al. 2020"

    linear: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("linear", 0, 1)

    def _bounds(self, graph: Graph, region: Box, batch: Batch) -> Tensor:
        leads = super()._bounds(graph, region, batch)
        if share := 1 - batch.ramp * (1 - self.linear):
            return (1 - share) * leads + share * margins(graph, region, batch.classes, "crown-ibp", rounding=False)
        return leads


@dataclass(eq=False)
class MTLIBP(IBP):
    """Train on an attack's examples, with the weight `ordinary`, and on intervals (De Palma et al. 2024).

    The paper's alpha is `1 - ordinary`. A higher `ordinary` buys clean accuracy, and leaves more for the tighter
    bounds and for branching to prove. A single step goes from a random start to a corner of the box.
    """

    paper = "De Palma et al. 2024"
    roles = ("attack", "objective")

    ordinary: float = 0.7
    steps: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("steps", 1, whole=True)

    def transform(self, batch: Batch) -> Batch:
        self.check(self.threat or batch.threat)
        batch, members = super().transform(batch), self.budget(batch).members
        return replace(batch, adversarial=batch.attack(Ascent(self.steps), members[int(batch.keys[0]) % len(members)]))
