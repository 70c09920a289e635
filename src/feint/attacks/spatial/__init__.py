"""Attacks under threats that are not norm balls."""

from feint.attacks.spatial.eot import EOT
from feint.attacks.spatial.grid import SpatialGrid, SpatialSearch
from feint.attacks.spatial.patch_pgd import PatchPGD
from feint.attacks.spatial.random_search import FlowRS, PatchRS
from feint.attacks.spatial.stadv import StAdv

__all__ = ["EOT", "FlowRS", "PatchPGD", "PatchRS", "SpatialGrid", "SpatialSearch", "StAdv"]
