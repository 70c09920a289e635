"""Attacks on text."""

from feint.attacks.text.deepwordbug import DeepWordBug
from feint.attacks.text.hotflip import HotFlip
from feint.attacks.text.substitution import WordSubstitution

__all__ = ["DeepWordBug", "HotFlip", "WordSubstitution"]
