"""Attacks whose examples are meant to fool other models than the ones that they are made on."""

from feint.attacks.transfer.best import Transfer
from feint.attacks.transfer.papers import BSR, DIFGSM, MIFGSM, SIFGSM, SINIFGSM, TIFGSM
from feint.attacks.transfer.recipe import Recipe as Recipe
from feint.attacks.transfer.recipe import TransferAttack as TransferAttack
from feint.attacks.transfer.scheduled import ScheduledEnsemble
from feint.attacks.transfer.substitute import Substitute as Substitute
from feint.attacks.transfer.transforms import Noise as Noise
from feint.attacks.transfer.transforms import Scale as Scale
from feint.attacks.transfer.transforms import Transform as Transform
from feint.attacks.transfer.transforms import Translate as Translate
from feint.attacks.transfer.warps import Jitter as Jitter
from feint.attacks.transfer.warps import Resize as Resize
from feint.attacks.transfer.warps import Shuffle as Shuffle

__all__ = ["BSR", "DIFGSM", "MIFGSM", "SIFGSM", "SINIFGSM", "TIFGSM", "ScheduledEnsemble", "Transfer"]
