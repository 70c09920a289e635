"""Defenses at test time, each with the attack that suits it. docs/defenses.md shows how to write one."""

from feint.defenses.base import Defense as Defense
from feint.defenses.base import Detector as Detector
from feint.defenses.base import Seen as Seen
from feint.defenses.base import bpda as bpda
from feint.defenses.binding import defend as defend
from feint.defenses.detectors import *  # noqa: F403
from feint.defenses.filters import *  # noqa: F403
from feint.defenses.purifiers import *  # noqa: F403
from feint.defenses.registry import by_name as by_name
from feint.defenses.registry import load as load
from feint.defenses.registry import methods as methods
from feint.defenses.registry import parse as parse
from feint.defenses.registry import usage as usage
from feint.defenses.stack import Classifier as Classifier
from feint.defenses.stack import Defended as Defended
from feint.twin.sealed import sealed as sealed
