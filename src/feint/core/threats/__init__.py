"""Threats that are not norm balls."""

from feint.core.threats.blind_spot import BlindSpot
from feint.core.threats.flow import Flow
from feint.core.threats.patch import Patch
from feint.core.threats.physical import Physical
from feint.core.threats.rotation import Rotation
from feint.core.threats.transformation import Transformation

__all__ = ["BlindSpot", "Flow", "Patch", "Physical", "Rotation", "Transformation"]
