"""Defenses that need no fitting."""

from feint.defenses.filters.bit_depth import BitDepth
from feint.defenses.filters.consensus import Consensus
from feint.defenses.filters.jpeg import JPEG
from feint.defenses.filters.linear import Gaussian, Mean
from feint.defenses.filters.median import Median
from feint.defenses.filters.non_local import NonLocalMeans
from feint.defenses.filters.randomised import InputDropout, RandomCrop, RandomResizePad

__all__ = [
    "JPEG",
    "BitDepth",
    "Consensus",
    "Gaussian",
    "InputDropout",
    "Mean",
    "Median",
    "NonLocalMeans",
    "RandomCrop",
    "RandomResizePad",
]
