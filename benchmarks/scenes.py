"""Detectors and segmenters: python benchmarks/scenes.py MATERIAL [--images 3] [--only detr]

DETR on COCO's images, and two small segmenters that are trained here on the demo's digits. The peer is PGD as people
write it in PyTorch, on the model's training loss.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import feint
from feint.attacks import DAG, PGD, Houdini
from feint.core.text import counted
from feint.demo.models import digits

DETR = "facebook/detr-resnet-50"
DIGITS_EPS = 26 / 255


def plain_pgd(loss: Callable[[Tensor], Tensor], x: Tensor, eps: float, steps: int) -> Tensor:
    point = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(steps):
        loss(point.requires_grad_()).backward()
        point = (point.detach() + eps / 10 * point.grad.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point


def shown(result: feint.Result, clean: bool = False) -> str:
    return " | ".join(f"{m.clean if clean else m.attacked[0]:.1%}" for m in result.measures.values())


def _graded(pixels: Tensor) -> torch.Size | None:
    """The size of a pass that is for a gradient."""
    return pixels.shape if pixels.requires_grad else None


def detector(folder: Path, images: int, clock: Callable[[], float]) -> None:
    import transformers

    net = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    passes = []
    net.model.backbone.register_forward_pre_hook(lambda _, given: passes.append((_graded(given[0]), clock())))
    start = clock()
    result = feint.evaluate(net, folder / "coco", feint.Linf(8 / 255), limit=images)
    seconds = clock() - start

    # Both are timed on the image that took most steps, with the objects in it.
    exhibit = max(result.gallery, key=lambda one: result.rows.backward[one.row])
    x, truth, own = exhibit.clean, result.rows.record[exhibit.row]["truth"], passes.copy()
    corners = torch.tensor(truth["boxes"]) / torch.tensor([x.shape[2], x.shape[1]] * 2)
    boxes = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)
    target = {"boxes": boxes, "class_labels": torch.tensor(truth["labels"])}
    plain_pgd(lambda point: net(**processor(255 * point, return_tensors="pt"), labels=[target]).loss, x, 8 / 255, 2)
    size, second_step = passes[-1]
    peer = clock() - second_step
    step = statistics.median(end - begin for (shape, begin), (_, end) in pairwise(own) if shape == size)

    title = f"DETR, {counted(result.samples, 'image')}, Linf 8/255"
    print(f"| {title} | mAP | mAP at 0.5 | Gradients | Seconds | Seconds a step |")
    print("|---|---:|---:|---:|---:|---:|")
    print(f"| No attack | {shown(result, True)} | | | |")
    print(f"| `evaluate` | {shown(result)} | {result.cost.backward} | {seconds:.0f} | {step:.2f} |")
    print(f"| Plain PyTorch PGD | | | | | {peer:.2f} |")
    print(f"\nGradients for each image: {result.rows.backward.tolist()}\n")


def canvases(split: str, count: int) -> tuple[Tensor, Tensor]:
    """Four digits to an image. Ink has its digit's class, counted from 1, and the rest is class 0."""
    x, y = digits(split)
    picks = torch.randint(len(x), (count, 4), generator=torch.Generator().manual_seed(0))

    def tiled(parts: Tensor) -> Tensor:
        return parts.view(count, 2, 2, 28, 28).transpose(2, 3).reshape(count, 56, 56)

    return tiled(x[picks])[:, None], tiled((x[picks, 0] > 0.25) * (y[picks] + 1)[..., None, None])


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = (1, 8, 1), (8, 16, 2), (16, 32, 2), (32, 32, 2), (32, 48, 1)
        first, *blocks = (
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in shapes
        )
        self.fine, self.blank, self.deep = first, nn.Conv2d(8, 1, 1), nn.Sequential(*blocks, nn.Conv2d(48, 10, 3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return torch.cat([self.blank(fine), functional.interpolate(self.deep(fine), x.shape[2:], mode="bilinear")], 1)


def trained(eps: float, steps: int = 300) -> nn.Module:
    """With `eps`, on examples from one step after a random start."""
    torch.manual_seed(0)
    net, (images, masks) = Segmenter(), canvases("train", 8 * steps)
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=steps)
    for x, mask in zip(images.split(8), masks.split(8), strict=True):
        if eps:
            x = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(net(x), mask), x)
            x = (x.detach() + 0.7 * eps * gradient.sign()).clamp(0, 1)
        optimiser.zero_grad()
        functional.cross_entropy(net(x), mask).backward()
        optimiser.step()
        schedule.step()
    return net.eval()


def segmenters(clock: Callable[[], float], count: int = 32) -> None:
    (x, masks), threat = canvases("test", count), feint.Linf(DIGITS_EPS)
    print(f"| Segmenter, {count} images, {threat} | Attack | mIoU | Pixel accuracy | Seconds | ms a gradient |")
    print("|---|---|---:|---:|---:|---:|")
    for name, net in ("Plain", trained(0)), ("Trained on examples", trained(DIGITS_EPS)):
        print(f"| {name} | none | {shown(feint.evaluate(net, (x, masks), feint.Linf(0)), True)} | | |")
        start = clock()
        found = plain_pgd(lambda point, net=net: functional.cross_entropy(net(point), masks), x, DIGITS_EPS, 40)
        seconds, scored = clock() - start, feint.evaluate(net, (found, masks), feint.Linf(0))
        print(f"| | Plain PyTorch PGD, 40 steps | {shown(scored)} | {seconds:.2f} | {25 * seconds / count:.2f} |")
        for attack in PGD(), DAG(), Houdini(), None:
            start = clock()
            result = (
                feint.attack(net, (x, masks), threat, attack) if attack else feint.evaluate(net, (x, masks), threat)
            )
            seconds, label = clock() - start, f"`{attack.name if attack else 'evaluate'}`"
            print(f"| | {label} | {shown(result)} | {seconds:.2f} | {1000 * seconds / result.cost.backward:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--images", type=int, default=3, help="How many of COCO's images to take.")
    parser.add_argument("--only", choices=("detr", "digits"))
    parser.add_argument("--cpu-time", action="store_true", help="Report processor time, for a busy machine.")
    options = parser.parse_args()
    timer = time.process_time if options.cpu_time else time.perf_counter
    if options.only != "digits":
        detector(options.material, options.images, timer)
    if options.only != "detr":
        segmenters(timer)
