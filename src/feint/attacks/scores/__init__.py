"""Attacks that see only scores."""

from feint.attacks.scores.nes import NES, NESLabelOnly, NESTopK
from feint.attacks.scores.one_pixel import OnePixel
from feint.attacks.scores.sparse_rs import SparseRS
from feint.attacks.scores.spsa import SPSA
from feint.attacks.scores.square import Square

__all__ = ["NES", "SPSA", "NESLabelOnly", "NESTopK", "OnePixel", "SparseRS", "Square"]
