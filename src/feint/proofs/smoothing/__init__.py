"""Randomized smoothing (Cohen et al. 2019): statistical certificates for any model's vote under Gaussian noise."""

from feint.proofs.smoothing.ballot import Ballot, varies
from feint.proofs.smoothing.classifier import Smoothed
from feint.proofs.smoothing.trial import Smoothing

__all__ = ["Ballot", "Smoothed", "Smoothing", "varies"]
