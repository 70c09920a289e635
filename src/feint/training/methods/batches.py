"""Changes to a batch that several methods make."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from feint.core.rows import spread
from feint.training.batch import Batch, select


def with_inputs(batch: Batch, inputs: Tensor) -> Batch:
    """The batch with other examples, or with other samples if it has no examples."""
    return replace(batch, x=inputs) if batch.adversarial is None else replace(batch, adversarial=inputs)


@contextmanager
def differentiating(batch: Batch) -> Iterator[Batch]:
    """Gradients on and a batch that can have them, for a loss that needs them even in a validation step."""
    usable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        yield batch if usable else select(batch, np.arange(len(batch.x)))


@contextmanager
def tracked(batch: Batch) -> Iterator[Batch]:
    """While open, the batch with logits that have two derivatives with respect to its inputs."""
    # The fused kernels of attention have only one.
    with differentiating(batch) as batch, sdpa_kernel(SDPBackend.MATH):
        yield batch if batch.inputs.requires_grad else with_inputs(batch, batch.inputs.detach().requires_grad_())


def slope(values: Tensor, batch: Batch) -> Tensor:
    """The gradient of each row's value at the inputs of a tracked batch. It has a gradient in its turn."""
    return torch.autograd.grad(values.sum(), batch.inputs, create_graph=True)[0]


def noisy(batch: Batch, sigma: float | Tensor, purpose: str) -> Tensor:
    """The inputs with Gaussian noise, within the bounds. `sigma` is a share of the range, or one for each row."""
    (low, high), x = batch.bounds, batch.inputs.detach()
    scale = spread(torch.as_tensor(sigma).to(x) * (high - low), x)
    return x.addcmul(batch.random(purpose).normal(*x.shape[1:]), scale).clamp_(low, high)


def chance(batch: Batch) -> np.random.Generator:
    """For draws that hold for a whole step."""
    return np.random.default_rng(int(batch.keys[0]))
