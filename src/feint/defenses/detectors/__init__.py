"""Detectors that are fitted, and then calibrated on held-out clean data."""

from feint.defenses.detectors.density import KernelDensity
from feint.defenses.detectors.lid import LID
from feint.defenses.detectors.magnet import MagNet
from feint.defenses.detectors.networks import ActivationDetector, LabelRestorer
from feint.defenses.detectors.pca import PCA
from feint.defenses.detectors.squeezing import FeatureSqueezing

__all__ = ["LID", "PCA", "ActivationDetector", "FeatureSqueezing", "KernelDensity", "LabelRestorer", "MagNet"]
