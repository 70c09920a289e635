"""Attacks on detectors and segmenters."""

from feint.attacks.scenes.dag import DAG
from feint.attacks.scenes.houdini import Houdini

__all__ = ["DAG", "Houdini"]
