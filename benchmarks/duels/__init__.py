"""Each of feint's attacks, paired with the same attack in other libraries at equal steps or queries."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import MagicMock

from torch import Tensor, nn

from feint.attacks import Attack
from feint.core.threat import Threat

sys.modules.setdefault("visdom", MagicMock())  # adv-lib imports it for live plots, which are off here

Peer = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""From a frozen model, inputs and labels (or targets) to examples."""


@dataclass(frozen=True)
class Duel:
    setting: str
    """mnist, cifar or imagenet."""
    count: int
    threat: Threat
    """With no budget, the measure is the median distance; with one, the samples broken within it."""
    attack: Attack
    effort: str
    """The steps or queries that both sides get, in words."""
    peers: dict[str, Peer]
    """By library. A peer that is many times slower than another may be left out."""
    targeted: bool = False
    """Whether to aim at the class after the label."""
