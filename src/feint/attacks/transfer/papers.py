"""Published transfer attacks, as recipes.

All of them take their papers' 10 steps and momentum of 1, and differ from them in three ways. A step is PGD's
2.5 eps / steps and not eps / steps, which can only just reach the edge of the budget. Cross-entropy is taken as
log-odds, so it never saturates. And each sample gets random draws of its own.
"""

from dataclasses import dataclass, replace
from typing import Any

from feint.attacks.transfer.recipe import Recipe, TransferAttack
from feint.attacks.transfer.transforms import Scale, Translate
from feint.attacks.transfer.warps import Resize, Shuffle
from feint.core.run import Run


@dataclass(frozen=True)
class MIFGSM(TransferAttack):
    """Momentum (Dong et al. 2018), on the mean logits of the surrogates."""

    paper = "Dong et al. 2018"

    steps: int = 10
    step_size: float | None = None
    momentum: float = 1.0
    loss: str = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pieces()  # they check their own settings

    def recipe(self, run: Run) -> Recipe:
        return replace(Recipe(self.steps, self.step_size, self.momentum, loss=self.loss), **self._pieces())

    def _pieces(self) -> dict[str, Any]:
        """What it adds to momentum."""
        return {}


@dataclass(frozen=True)
class DIFGSM(MIFGSM):
    """Momentum with input diversity (Xie et al. 2019): the image shrinks by up to a tenth, and is padded.

    The paper enlarges the canvas by as much, takes the nearest pixel, and does so on half of the steps. This keeps
    the size that the model expects, interpolates, and does so on a share `probability`.
    """

    paper = "Xie et al. 2019"

    probability: float = 1.0

    def _pieces(self) -> dict[str, Any]:
        return {"transforms": [Resize(probability=self.probability)]}


@dataclass(frozen=True)
class TIFGSM(MIFGSM):
    """Momentum on blurred gradients (Dong et al. 2019).

    The paper's Gaussian has a `sigma` of 4 pixels, chosen for defended models at 299 pixels, and this takes half of
    that. On images under 224 pixels it shrinks with the root of the shorter side.
    """

    paper = "Dong et al. 2019"

    sigma: float = 2.0

    def recipe(self, run: Run) -> Recipe:
        share = min(1, min(run.x.shape[-2:]) / 224) ** 0.5
        return replace(super().recipe(run), transforms=[Translate(self.sigma * share)])

    def _pieces(self) -> dict[str, Any]:
        return {"transforms": [Translate(self.sigma)]}


@dataclass(frozen=True)
class SIFGSM(MIFGSM):
    """Momentum on `copies` of the input, each half as bright as the last (Lin et al. 2020)."""

    paper = "Lin et al. 2020"

    copies: int = 5

    def _pieces(self) -> dict[str, Any]:
        return {"transforms": [Scale()], "copies": self.copies}


@dataclass(frozen=True)
class SINIFGSM(SIFGSM):
    """`SIFGSM` with Nesterov's momentum (Lin et al. 2020). The look ahead stays within the bounds."""

    def _pieces(self) -> dict[str, Any]:
        return super()._pieces() | {"nesterov": True}


@dataclass(frozen=True)
class BSR(MIFGSM):
    """Momentum on `copies` whose blocks are shuffled and rotated (Wang et al. 2024).

    `blocks` and the rotation of up to 24 degrees are the paper's. It takes 20 copies, and this takes 5.
    """

    paper = "Wang et al. 2024"

    copies: int = 5
    blocks: int = 2

    def _pieces(self) -> dict[str, Any]:
        return {"transforms": [Shuffle(self.blocks)], "copies": self.copies}
