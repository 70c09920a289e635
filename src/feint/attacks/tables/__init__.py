"""Attacks on tables. The solvers need SciPy, so they load with the task and not here."""

from feint.attacks.tables.methods import FeatureSearch, RegionApprox, RegionExact

__all__ = ["FeatureSearch", "RegionApprox", "RegionExact"]
