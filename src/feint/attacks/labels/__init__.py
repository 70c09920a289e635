"""Attacks that see only labels."""

from feint.attacks.labels.boundary import Boundary
from feint.attacks.labels.hopskipjump import HopSkipJump
from feint.attacks.labels.rays import RayS

__all__ = ["Boundary", "HopSkipJump", "RayS"]
