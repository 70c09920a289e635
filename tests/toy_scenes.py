"""A detector and a segmenter whose answers can be worked out by hand, and COCO data for them."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms

CELL = 4
NAMES = ["red", "green", "blue"]


class Colours(nn.Module):
    """Each pixel is of its brightest channel, or background where none is above a half."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(3, 4, 1)
        with torch.no_grad():
            self.mix.weight.copy_(20 * torch.eye(4)[:, 1:, None, None])
            self.mix.bias.copy_(torch.tensor([10.0, 0, 0, 0]))

    def forward(self, x):
        return {"out": self.mix(x)}


class Cells(nn.Module):
    """Reports each cell of a grid in which a channel's mean is above a half, with labels from 1."""

    def forward(self, images):
        return [self.find(image) for image in images]

    def find(self, image):
        means = nn.functional.avg_pool2d(image, CELL)
        labels, rows, columns = (means > 0.5).nonzero().unbind(1)
        boxes = CELL * torch.stack([columns, rows, columns + 1, rows + 1], 1).float()
        scores = torch.sigmoid(20 * (means[labels, rows, columns] - 0.5))
        kept = batched_nms(boxes, scores, labels, 0.5)
        return {"boxes": boxes[kept], "labels": labels[kept] + 1, "scores": scores[kept]}


def scenes(levels=(132, 136, 160), mixed=True):
    """8-bit images, targets and masks. Each has two cells at one of `levels`, so 128 is the least that is found."""
    images, targets, masks = [], [], []
    for number, level in enumerate(levels):
        image = torch.full((3, 12, 16 + CELL * number * mixed), 40, dtype=torch.uint8)
        mask, boxes, labels = torch.zeros(image.shape[1:], dtype=torch.long), [], []
        for channel, top, left in ((number % 3, 0, CELL), ((number + 1) % 3, 2 * CELL, 2 * CELL)):
            image[channel, top : top + CELL, left : left + CELL] = level
            mask[top : top + CELL, left : left + CELL] = channel + 1
            boxes.append([left, top, left + CELL, top + CELL])
            labels.append(channel + 1)
        images.append(image)
        targets.append({"boxes": torch.tensor(boxes, dtype=torch.float), "labels": torch.tensor(labels)})
        masks.append(mask)
    return images, targets, masks


def write_coco(folder, edit=lambda content: None, file="instances_val.json", pictures="val"):
    """`scenes` as files. `edit` may change the JSON before it is written."""
    content = {"images": [], "annotations": [], "categories": [{"id": n, "name": s} for n, s in enumerate(NAMES, 1)]}
    (folder / pictures).mkdir(parents=True, exist_ok=True)
    for number, (image, target, _) in enumerate(zip(*scenes(), strict=True)):
        Image.fromarray(np.moveaxis(image.numpy(), 0, 2)).save(folder / pictures / f"{number}.png")
        height, width = image.shape[1:]
        content["images"].append({"id": 10 + number, "file_name": f"{number}.png", "height": height, "width": width})
        for (left, top, right, bottom), label in zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True):
            entry = {"id": len(content["annotations"]) + 1, "image_id": 10 + number, "category_id": label, "iscrowd": 0}
            outline = [left, top, right, top, right, bottom, left, bottom]
            content["annotations"].append(
                entry | {"bbox": [left, top, CELL, CELL], "area": 16, "segmentation": [outline]}
            )
    edit(content)
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(json.dumps(content))
    return folder
