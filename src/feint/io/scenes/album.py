"""Images of any sizes, with what is in them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.boxes import Objects
from feint.io.readers.images import eight_bit


class Album(ABC):
    """The images that a job takes. A `row` is a place in `index`, and classes are numbered as by the model."""

    index: np.ndarray
    """Each image's position in the source."""
    origin: str
    names: list[str] | None = None
    notes: Sequence[str] = ()
    decoded = True
    """Whether the images come from files, so that they may be read in grey."""
    grey = False
    layout = "first"
    """Where the user has the channels: `first`, `last`, or `flat` for nowhere."""
    stacked = False
    """Whether the user has the images in one array."""

    def describe(self, row: int) -> str:
        return f"image {self.index[row]} of {self.origin}" if self.names is None else self.names[row]

    def pixels(self, image: Image.Image, row: int) -> Tensor:
        converted = eight_bit(image, self.describe(row)).convert("L" if self.grey else "RGB")
        return torch.from_numpy(np.atleast_3d(np.array(converted))).permute(2, 0, 1)

    @abstractmethod
    def image(self, row: int) -> Tensor:
        """Channels first, in the type that it is stored in."""

    @abstractmethod
    def bind(self, names: Sequence[str] | None, classes: int | None) -> Sequence[str] | None:
        """Number the classes for a model that has these `names`, and return what to call them.

        `classes` is how many a segmenter has, and None for a detector.
        """

    @abstractmethod
    def objects(self, row: int) -> Objects: ...

    @abstractmethod
    def mask(self, row: int, size: Sequence[int]) -> np.ndarray:
        """The class of each pixel, or `VOID`, in an image of this height and width."""

    @abstractmethod
    def annotations(self, row: int, size: Sequence[int]) -> list[dict[str, Any]]:
        """Its entries for a COCO file, apart from their own and the image's id."""

    @abstractmethod
    def categories(self) -> list[dict[str, Any]]:
        """Likewise."""

    def image_id(self, row: int) -> Any:
        return int(self.index[row])
