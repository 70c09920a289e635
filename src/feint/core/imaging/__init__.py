"""Differentiable operations on batches of images, shaped (rows, channels, height, width), each row in its own way."""

from feint.core.imaging.camera import Camera
from feint.core.imaging.penalties import roughness, unprintability
from feint.core.imaging.placing import Placement, place

__all__ = ["Camera", "Placement", "place", "roughness", "unprintability"]
