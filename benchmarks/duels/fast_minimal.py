"""FMN, DDN, sigma-zero, PDPGD and FAB."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from adv_lib import attacks as adv_lib
from torch import Tensor

import feint
from duels import Duel
from feint.attacks import DDN, FAB, FMN, PDPGD, SigmaZero

POWERS = {feint.Linf(): math.inf, feint.L2(): 2, feint.L1(): 1, feint.L0(): 0}
COUNTS = {"mnist": 32, "cifar": 128}
FMN_STEPS = {"mnist": {math.inf: 100, 0: 10}, "cifar": {math.inf: 10, 0: 10}}
"""Where a longer first step makes adv-lib's FMN stronger than its default of 1."""


def peer(attack: Callable[..., Tensor], **options: object) -> dict[str, Callable[..., Tensor]]:
    return {"adv-lib": partial(attack, **options)}


def duels(setting: str, count: int) -> Iterator[Duel]:
    for threat, p in POWERS.items():
        peers = peer(adv_lib.fmn, norm=p, steps=100, α_init=FMN_STEPS[setting].get(p, 1))
        yield Duel(setting, count, threat, FMN(100), "100 steps", peers)
    yield Duel(setting, count, feint.L2(), DDN(100), "100 steps", peer(adv_lib.ddn, steps=100, levels=None))
    yield Duel(setting, count, feint.L0(), SigmaZero(100), "100 steps", peer(adv_lib.sigma_zero, num_steps=100))
    for threat, p in POWERS.items():
        yield Duel(setting, count, threat, PDPGD(100), "100 steps", peer(adv_lib.pdpgd, norm=p, num_steps=100))
    for threat, p in list(POWERS.items())[:3]:
        yield Duel(setting, count, threat, FAB(20), "20 steps", peer(adv_lib.fab, norm=p, n_iter=20))
    peers = peer(adv_lib.fab, norm=math.inf, n_iter=20, restarts=3, targeted_restarts=True)
    yield Duel(setting, count, feint.Linf(), FAB(20, rivals=3), "3 classes x 20 steps", peers)


DUELS = [
    *(duel for setting, count in COUNTS.items() for duel in duels(setting, count)),
    Duel("imagenet", 8, feint.L2(), FMN(30), "30 steps", peer(adv_lib.fmn, norm=2, steps=30)),
]
