"""Expectation over transformations."""

from dataclasses import dataclass

from feint.attacks.gradient.pgd import PGD


@dataclass(frozen=True)
class EOT(PGD):
    """PGD on the expected loss (Athalye et al. 2018), for a `Physical` threat or a random model.

    The averaging is the engine's, which gives any attack the mean of eight draws there. The paper penalises the
    distance in LAB space; this keeps within the threat's ball.
    """

    paper = "Athalye et al. 2018"

    steps: int = 50
