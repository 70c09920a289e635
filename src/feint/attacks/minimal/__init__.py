"""Attacks that follow gradients to the smallest distance."""

from feint.attacks.minimal.carlini_wagner import CarliniWagner
from feint.attacks.minimal.deepfool import DeepFool
from feint.attacks.minimal.ead import EAD
from feint.attacks.minimal.fab import FAB
from feint.attacks.minimal.fmn import DDN, FMN
from feint.attacks.minimal.jsma import JSMA
from feint.attacks.minimal.lbfgs import LBFGS
from feint.attacks.minimal.pdpgd import PDPGD
from feint.attacks.minimal.sigma_zero import SigmaZero

__all__ = ["DDN", "EAD", "FAB", "FMN", "JSMA", "LBFGS", "PDPGD", "CarliniWagner", "DeepFool", "SigmaZero"]
