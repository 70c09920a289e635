"""Attacks, one paper a file, in folders by what the attacker can see. What folders share sits beside them."""

from feint.attacks.fitted import *  # noqa: F403
from feint.attacks.fitted import Fitted as Fitted
from feint.attacks.fitted import load as load
from feint.attacks.gradient import *  # noqa: F403
from feint.attacks.labels import *  # noqa: F403
from feint.attacks.methods import FITTED as FITTED
from feint.attacks.methods import METHODS as METHODS
from feint.attacks.methods import by_name as by_name
from feint.attacks.minimal import *  # noqa: F403
from feint.attacks.policies import *  # noqa: F403
from feint.attacks.scenes import *  # noqa: F403
from feint.attacks.scores import *  # noqa: F403
from feint.attacks.spatial import *  # noqa: F403
from feint.attacks.speech import *  # noqa: F403
from feint.attacks.tables import *  # noqa: F403
from feint.attacks.text import *  # noqa: F403
from feint.attacks.transfer import *  # noqa: F403
from feint.attacks.transfer import Recipe as Recipe
from feint.attacks.transfer import Substitute as Substitute
from feint.core import losses as losses
from feint.core.attack import Attack as Attack
from feint.core.run import Run as Run
