"""Finding the range and normalisation of a surrogate that states none. A wrong one would weaken the attack."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from feint.core.model import Model
from feint.core.threat import Bounds
from feint.io.models import Moments, load_model

_CLEAR_LEAD = 0.1


@dataclass(frozen=True, eq=False)
class Convention:
    """One way in which networks take their inputs."""

    name: str
    bounds: Bounds
    mean: Moments = None
    std: Moments = None

    def on(self, bare: Model) -> Model:
        return load_model(bare, bounds=self.bounds, mean=self.mean, std=self.std)


def clearly_better(
    victim: Model, channels: int, samples: int, to_beat: int, count: Callable[[Convention], int]
) -> Convention | None:
    """The common convention under which a network does best, if that is well above `to_beat`.

    `count` tells on how many of the `samples` it is right under one.
    """
    wanted = to_beat + max(2, math.ceil(_CLEAR_LEAD * samples))
    if wanted > samples:
        return None
    ranges = [bounds for bounds in ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)) if bounds != victim.bounds]
    common = [Convention("inputs from {:g} to {:g}".format(*bounds), bounds) for bounds in ranges]
    if channels == 3:
        common.insert(
            0, Convention("ImageNet's mean and std", (0.0, 1.0), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        )
    if victim.mean is not None or victim.std is not None:
        common.insert(0, Convention("the model's mean and std", victim.bounds, victim.mean, victim.std))
    counts = [count(convention) for convention in common]
    return common[counts.index(max(counts))] if max(counts) >= wanted else None
