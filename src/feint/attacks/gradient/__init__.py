"""Attacks that follow gradients within a fixed budget, and fooling images."""

from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.bim import BIM
from feint.attacks.gradient.feature_adversary import FeatureAdversary
from feint.attacks.gradient.fgsm import FGSM
from feint.attacks.gradient.fooling import EvolvedFooling, Fooling
from feint.attacks.gradient.least_likely import LeastLikely
from feint.attacks.gradient.pgd import PGD
from feint.attacks.gradient.rfgsm import RFGSM
from feint.attacks.gradient.slide import SLIDE

__all__ = [
    "APGD",
    "BIM",
    "FGSM",
    "PGD",
    "RFGSM",
    "SLIDE",
    "EvolvedFooling",
    "FeatureAdversary",
    "Fooling",
    "LeastLikely",
]
