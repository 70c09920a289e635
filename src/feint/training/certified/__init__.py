"""Training for proofs: on bounds, on a Lipschitz constant, or for randomized smoothing."""

from feint.training.certified.bounded import CROWNIBP, IBP, MTLIBP
from feint.training.certified.layers import MaxMin, Rescaled, TwoSidedReLU
from feint.training.certified.lipschitz import LMT, GroupSort, Nonexpansive, Parseval
from feint.training.certified.smoothing import Smoothing

__all__ = [
    "CROWNIBP",
    "IBP",
    "LMT",
    "MTLIBP",
    "GroupSort",
    "MaxMin",
    "Nonexpansive",
    "Parseval",
    "Rescaled",
    "Smoothing",
    "TwoSidedReLU",
]
