"""Adversarial training on hidden layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.rows import spread
from feint.training.batch import Batch
from feint.training.method import Course, Inner, Method
from feint.training.methods.anatomy import Anatomy, hooked
from feint.training.methods.batches import differentiating
from feint.training.methods.committee import members_of


@dataclass(eq=False)
class HiddenLayers(Method):
    """Train with the output of `layer` moved along the sign of its gradient (Sankaranarayanan et al. 2018).

    `layer` is one name or several with commas between them; by default the first block. Each entry moves by `size`
    times the standard deviation of the sample's activations, so that scaling the layer up gains nothing. `weight`
    is the share of the loss that is taken so. The paper scales by the range, and saves a pass by taking the
    gradient of the batch before, which is no attack on this one.
    """

    paper = "Sankaranarayanan et al. 2018"

    layer: str | None = None
    size: float = 0.2
    weight: float = 0.5

    def __post_init__(self) -> None:
        self.require("size")
        self.require("weight", 0, 1)
        self._names: list[str] = []

    def start(self, course: Course) -> None:
        self._names = []
        self._layers(course.sample(2))

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        with self.attacked(batch) as clean:
            moved = inner(replace(batch))
        return torch.lerp(inner(clean), moved, self.weight)

    @contextmanager
    def attacked(self, batch: Batch) -> Iterator[Batch]:
        """While open, every pass over this batch has its layers moved. It gives the batch with unmoved logits."""
        layers, shifts = self._layers(batch), dict[nn.Module, Tensor]()

        def probe(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            shifts[layer] = torch.zeros_like(output, requires_grad=True)
            return output + shifts[layer]

        def move(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            deviation = (output.float().var(tuple(range(1, output.ndim)), correction=0) + 1e-12).sqrt()
            return output + shifts[layer] * spread(self.size * batch.ramp * deviation, output).to(output.dtype)

        with differentiating(replace(batch)) as clean, hooked(layers, probe):
            loss = functional.cross_entropy(clean.logits, clean.y)
        gradients = torch.autograd.grad(loss, list(shifts.values()), retain_graph=True, materialize_grads=True)
        shifts.update({layer: gradient.sign() for layer, gradient in zip(shifts, gradients, strict=True)})
        with hooked(layers, move):
            yield clean

    def _layers(self, batch: Batch) -> list[nn.Module]:
        members = members_of(batch.net)
        if not self._names:
            anatomy = Anatomy(members[0], lambda: batch.forward(batch.x[:2]))
            self._names = list(dict.fromkeys(visit.name for visit in anatomy.layers(self.layer)))
        return [member.get_submodule(name) for member in members for name in self._names]
