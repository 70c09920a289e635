"""Defenses that learn what clean data looks like."""

from feint.defenses.purifiers.denoisers import Autoencoder, GuidedDenoiser
from feint.defenses.purifiers.projection import DefenseGAN
from feint.defenses.purifiers.synthesis import AnalysisBySynthesis

__all__ = ["AnalysisBySynthesis", "Autoencoder", "DefenseGAN", "GuidedDenoiser"]
