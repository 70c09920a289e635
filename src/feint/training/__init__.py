"""Training methods: losses, transforms and layers for your own loop, or for `feint.train`."""

from feint.training.adversarial import FGSM as FGSM
from feint.training.adversarial import MPGD as MPGD
from feint.training.adversarial import PGD as PGD
from feint.training.adversarial import Fast as Fast
from feint.training.adversarial import Plain as Plain
from feint.training.batch import Batch as Batch
from feint.training.certified import *  # noqa: F403
from feint.training.method import Budgeted as Budgeted
from feint.training.method import Method as Method
from feint.training.method import Stage as Stage
from feint.training.methods import *  # noqa: F403
from feint.training.registry import METHODS as METHODS
from feint.training.registry import by_name as by_name
from feint.training.registry import usage as usage
from feint.training.trades import TRADES as TRADES
