"""Further training methods, and the layers that they insert."""

from feint.training.methods.averaging import WeightAveraging
from feint.training.methods.awp import AWP
from feint.training.methods.boxes import BoxCrops, crop_to_boxes
from feint.training.methods.committee import Committee
from feint.training.methods.curriculum import Curriculum
from feint.training.methods.decay import WeightDecay
from feint.training.methods.distillation import Distillation
from feint.training.methods.ensembles import ADP, Ensemble, GradientDiversity
from feint.training.methods.filters import Growing, Pruning
from feint.training.methods.hidden import HiddenLayers
from feint.training.methods.inserted import Binarised, FilterEncoding, VectorQuantised
from feint.training.methods.layers import Binarise, Bottleneck, Quantise
from feint.training.methods.mixup import Mixup
from feint.training.methods.noise import GaussianNoise, Stability
from feint.training.methods.pairing import LogitPairing
from feint.training.methods.penalties import InputGradient, Jacobian, Margin
from feint.training.methods.several import SeveralThreats
from feint.training.methods.static import EnsembleAdversarial

__all__ = [
    "ADP",
    "AWP",
    "Binarise",
    "Binarised",
    "Bottleneck",
    "BoxCrops",
    "Committee",
    "Curriculum",
    "Distillation",
    "Ensemble",
    "EnsembleAdversarial",
    "FilterEncoding",
    "GaussianNoise",
    "GradientDiversity",
    "Growing",
    "HiddenLayers",
    "InputGradient",
    "Jacobian",
    "LogitPairing",
    "Margin",
    "Mixup",
    "Pruning",
    "Quantise",
    "SeveralThreats",
    "Stability",
    "VectorQuantised",
    "WeightAveraging",
    "WeightDecay",
    "crop_to_boxes",
]
