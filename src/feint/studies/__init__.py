"""Experiments on a model that end in a table and a plot. `feint.study` runs them."""

from feint.report.findings import Findings
from feint.studies.base import Study
from feint.studies.clever import Clever
from feint.studies.grid import Grid
from feint.studies.map import Map
from feint.studies.noise import Noise
from feint.studies.subspace import Subspace
from feint.studies.target import Target
from feint.studies.transfer import Transfer

__all__ = ["Clever", "Findings", "Grid", "Map", "Noise", "Study", "Subspace", "Target", "Transfer"]
