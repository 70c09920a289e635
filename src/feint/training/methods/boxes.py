"""Crops to the object's box."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.errors import InputError
from feint.core.rows import choose
from feint.training.batch import Batch
from feint.training.method import Method, Stage


@dataclass(eq=False)
class BoxCrops(Method):
    """Crop a `fraction` of the images to their object, so that the model learns less from the background.

    A proposal from the notes of a team in the NIPS 2018 Adversarial Vision Challenge. The other images stay whole,
    as they are at test time.
    """

    paper = "a NIPS 2018 challenge proposal"
    stage = Stage.CROP
    needs_boxes = True

    fraction: float = 0.5

    def __post_init__(self) -> None:
        self.require("fraction", 0, 1)

    def transform(self, batch: Batch) -> Batch:
        if batch.boxes is None:
            raise InputError("BoxCrops needs each image's left, top, right and bottom. Give boxes= or --boxes FILE.")
        chosen = batch.random("crop").fractions() < self.fraction
        return replace(batch, x=choose(chosen, crop_to_boxes(batch.x, batch.boxes), batch.x))


def crop_to_boxes(x: Tensor, boxes: Tensor) -> Tensor:
    """Each image's box, stretched to the size of the image.

    A box is its left, top, right and bottom edges in pixels, so the whole image is (0, 0, width, height). It is
    cut to the image, and a row of NaN stands for the whole.
    """
    boxes = torch.as_tensor(boxes).to(x.device, torch.promote_types(x.dtype, torch.float32))
    start, end = corners(boxes, x.shape)
    scale, centre = end - start, end + start - 1
    with torch.autocast(x.device.type, enabled=False):
        grid = functional.affine_grid(torch.cat([scale.diag_embed(), centre[..., None]], 2), list(x.shape), False)
    return functional.grid_sample(x.to(grid.dtype), grid, padding_mode="border", align_corners=False).to(x.dtype)


def corners(boxes: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Where the boxes start and end, as shares of the sides of images of this `shape`."""
    if len(shape) != 4 or boxes.shape != (shape[0], 4):
        shapes = f"{tuple(shape)} and {tuple(boxes.shape)}"
        raise InputError(f"Crops need images shaped (N, C, H, W) and boxes shaped (N, 4), not {shapes}.")
    size = boxes.new_tensor([shape[3], shape[2]])
    start = boxes[:, :2].nan_to_num(0).clamp_min(0)
    end = boxes[:, 2:].nan_to_num(torch.inf).minimum(size)
    if (empty := (end - start < 1).any(1)).any():
        raise InputError(
            f"The box {boxes[empty][0].tolist()} holds no whole pixel of an image that is {shape[3]} by "
            f"{shape[2]}. Give left, top, right and bottom in pixels, and not sizes or fractions."
        )
    return start / size, end / size
