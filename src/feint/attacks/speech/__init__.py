"""Attacks on speech."""

from feint.attacks.speech.carlini_wagner import CarliniWagnerAudio

__all__ = ["CarliniWagnerAudio"]
