"""Image classifiers that are trained on the spot on Fashion-MNIST, as objects and as files."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import material
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import feint
from features import Scratch, models

THREAT = feint.Linf(0.05)
_SAMPLES, _BATCH = 6400, 64


@dataclass(frozen=True)
class Subject(material.Case):
    files: tuple[object, ...] = ()
    """MODEL, DATA and the weights, for a command."""

    @property
    def data(self) -> tuple[Tensor, Tensor]:
        return self.x, self.y

    def __str__(self) -> str:
        return f"{self.name}, {len(self.x):,}"


def subject(scratch: Scratch, name: str, count: int, split: str = "t10k") -> Subject:
    """The model of this name in models.py, with frozen weights, and the first images of a split."""
    net, weights = trained(scratch, name)
    x, y = images(scratch, split, count)
    np.savez(path := scratch.fresh(".npz"), x=(255 * x).round().byte().numpy(), y=y.numpy())
    return Subject(name, net, x, y, THREAT, (f"{models.__file__}:{name}", path, "--weights", weights))


@cache
def images(scratch: Scratch, split: str, count: int) -> tuple[Tensor, Tensor]:
    return material.samples(models.convnet(), scratch.fashion / f"{split}-images-idx3-ubyte.gz", 0, count)


@cache
def trained(scratch: Scratch, name: str) -> tuple[nn.Module, Path]:
    return fit(scratch, name, *images(scratch, "train", _SAMPLES), _BATCH)


def fit(scratch: Scratch, name: str, x: Tensor, y: Tensor, size: int) -> tuple[nn.Module, Path]:
    """One short epoch on FGSM's examples, with no code of feint's, so that the inputs stay as feint changes."""
    torch.manual_seed(0)
    net = getattr(models, name)()
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(x) // size)
    for batch, labels in zip(x.split(size), y.split(size), strict=True):
        start = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(nn.functional.cross_entropy(net(start), labels), start)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net((batch + THREAT.eps * slope.sign()).clamp(0, 1)), labels).backward()
        optimizer.step()
        schedule.step()
    save_file(net.state_dict(), path := scratch.fresh(".safetensors"))
    return net.eval().requires_grad_(False), path


def still_right(case: material.Case, found: feint.Result | Tensor) -> str:
    """The samples that are right both clean and attacked, as scored here."""
    return f"{int((material.correct(case.model, case.x, case.y) & _held(case, found)).sum()):,} right"


def median_distance(case: material.Case, threat: feint.L2 | feint.Linf, found: feint.Result | Tensor) -> str:
    """Over the samples that are right when clean."""
    distances = threat.size(_examples(found) - case.x).masked_fill(_held(case, found), torch.inf)
    return f"median {float(distances[material.correct(case.model, case.x, case.y)].median()):.3g}"


def _held(case: material.Case, found: feint.Result | Tensor) -> Tensor:
    return material.correct(case.model, _examples(found), case.y)


def _examples(found: feint.Result | Tensor) -> Tensor:
    return found.detach() if isinstance(found, Tensor) else found.adversarial
