"""What a share of votes under Gaussian noise certifies, in L2 and in units of the noise's sigma.

Each takes a lower bound on the top class's share, and gives all the other votes to the runner-up.
"""

from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from feint.core.result import Result

_GRID = np.geomspace(1e-4, 1, 400)
"""Where the two older radii look for their free parameter. Any value of it gives a valid radius."""


def cohen(share: float) -> float:
    """Cohen et al. 2019. It is tight, so the other two are never larger."""
    return NormalDist().inv_cdf(share) if share > 0.5 else 0.0


def share_for(radius: float) -> float:
    """The inverse of `cohen`."""
    return NormalDist().cdf(radius)


def renyi(share: float) -> float:
    """Li et al. 2019, from the Rényi divergence between two Gaussians."""
    if share <= 0.5:
        return 0.0
    power = -100 * _GRID  # one less the order of the divergence
    mean = (np.logaddexp(power * np.log(share), power * np.log1p(-share)) - np.log(2)) / power
    return float(np.sqrt(np.max(-2 * (np.log(2) + mean) / (1 - power), initial=0)))


def pixel_dp(share: float) -> float:
    """Lécuyer et al. 2019, from the differential privacy of the Gaussian mechanism."""
    if share <= 0.5:
        return 0.0
    privacy = min(1, np.log(share / (1 - share)) / 2) * (1 - _GRID[:-1])
    slack = (share - np.exp(2 * privacy) * (1 - share)) / (1 + np.exp(privacy))
    return float(np.max(privacy / np.sqrt(2 * np.log(1.25 / slack))))


def other_radii(result: Result) -> dict[str, np.ndarray]:
    """For each sample, what the same votes give by the older theorems. Only a run in L2 with no budget has any."""
    smoothing, threat = result.settings.smoothing, result.threats[-1]
    if smoothing is None or threat.eps is not None or threat.norm != "L2":
        return {}
    sigma = smoothing["sigma"]
    shares = [share_for(radius / sigma) for radius in result.rows.proved.clip(0).tolist()]
    theorems = {"Renyi": renyi, "PixelDP": pixel_dp}
    return {name: sigma * np.array(list(map(theorem, shares))) for name, theorem in theorems.items()}
