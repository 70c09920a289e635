"""A detector and a segmenter for coco/. Stored fingerprints cover this code: do not edit it."""

import torch
from torch import nn


class Detector(nn.Module):
    """Detects each 4x4 cell in which the mean of a channel exceeds 0.5."""

    def forward(self, images):
        return [self.detect_cells(image) for image in images]

    def detect_cells(self, image):
        means = nn.functional.avg_pool2d(image, 4)
        labels, rows, columns = (means > 0.5).nonzero().unbind(1)
        boxes = 4 * torch.stack([columns, rows, columns + 1, rows + 1], 1).float()
        return {"boxes": boxes, "labels": labels + 1, "scores": (20 * (means[labels, rows, columns] - 0.5)).sigmoid()}


class Segmenter(nn.Module):
    """Assigns each pixel to its largest channel, or to the background if no channel exceeds 0.5."""

    def forward(self, x):
        return {"out": 20 * torch.cat([torch.full_like(x[:, :1], 0.5), x], 1)}


detector, segmenter = Detector(), Segmenter()
