"""Attacks that are fitted on some samples and applied to others."""

from feint.attacks.fitted.base import Fitted as Fitted
from feint.attacks.fitted.generators import ATN, GAP, UAN, AdvGAN
from feint.attacks.fitted.latent import Latent, Natural
from feint.attacks.fitted.patch import AdversarialPatch
from feint.attacks.fitted.reprogram import Reprogram
from feint.attacks.fitted.universal import Universal

load = Fitted.load

__all__ = ["ATN", "GAP", "UAN", "AdvGAN", "AdversarialPatch", "Latent", "Natural", "Reprogram", "Universal"]
