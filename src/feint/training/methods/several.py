"""Adversarial training against several threats."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from feint.core.errors import InputError
from feint.core.modes import evaluating
from feint.core.norms import L1, L2, Linf
from feint.core.threat import Threat
from feint.training.adversarial import PGD
from feint.training.batch import Batch, select


@dataclass(eq=False)
class SeveralThreats(PGD):
    """Attack under each of several threats, and train on the worst example or on all (Tramèr and Boneh 2019).

    `mode` is `max` or `average`. The threats are those of a `Union`, and any that `linf`, `l2` and `l1` add.
    Where that is only one, the other norms join it in about the paper's proportions for MNIST: for inputs of d
    entries, Linf eps goes with L2 eps sqrt(d) / 4 and L1 eps d / 20. `step_size` is for the first threat, and the
    others' are in proportion to their budgets. The attack in L1 is feint's PGD, where the paper has SLIDE.
    """

    paper = "Tramèr and Boneh 2019"

    mode: str = "max"
    linf: float | None = None
    l2: float | None = None
    l1: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in ("max", "average"):
            raise InputError(f"SeveralThreats's mode must be max or average, not {self.mode!r}.")
        for name in ("linf", "l2", "l1"):
            if getattr(self, name) is not None:
                self.require(name, 1e-12)

    def threats(self, threat: Threat, entries: int) -> list[Threat]:
        """What it trains against in a run under `threat`, on inputs of this many entries."""
        added = [kind(eps) for kind, eps in ((Linf, self.linf), (L2, self.l2), (L1, self.l1)) if eps]
        threats = [*threat.members, *added]
        proportions: dict[type[Threat], float] = {Linf: 1, L2: math.sqrt(entries) / 4, L1: entries / 20}
        if len(threats) > 1 or type(threat) not in proportions:
            return threats
        unit = threat.radius / proportions.pop(type(threat))
        return [threat, *(kind(unit * proportion) for kind, proportion in proportions.items())]

    def transform(self, batch: Batch) -> Batch:
        threats, count = self.threats(self.threat or batch.threat, batch.x[0].numel()), len(batch.x)
        share = self.step_size / threats[0].radius if self.step_size and threats[0].eps else 0
        examples = [PGD(threat, self.steps, share * threat.radius or None).examples(batch) for threat in threats]
        if self.mode == "average":
            return replace(select(batch, np.tile(np.arange(count), len(threats))), adversarial=torch.cat(examples))
        with torch.no_grad(), evaluating(batch.net):
            losses = [functional.cross_entropy(batch.forward(x), batch.y, reduction="none") for x in examples]
        worst = torch.stack(losses).argmax(0)
        return replace(batch, adversarial=torch.stack(examples)[worst, torch.arange(count, device=worst.device)])
