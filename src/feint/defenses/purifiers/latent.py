"""Generators that are cheap to invert, and the descent that inverts them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError
from feint.core.fitting import Step
from feint.defenses.fitted.lesson import Lesson

_MOST_WEIGHTS = 1 << 28
_SAMPLES, _RATE = 100_000, 3e-3
_VARIANCE_SAMPLES = 256


def descend(loss: Callable[[Tensor], Tensor], code: Tensor, steps: int, step_size: float) -> Tensor:
    """Adam on each row of `code`, with a step that falls to zero. `loss` may have any shape."""
    with torch.inference_mode(False), torch.enable_grad():
        code = code.detach().clone()
        mean, square = torch.zeros_like(code), torch.zeros_like(code[..., :1])
        for step in range(1, steps + 1):
            (gradient,) = torch.autograd.grad(loss(code.requires_grad_()).sum(), code)
            # One scale for a whole code: with one for each entry, rounding errors would grow into steps.
            mean.lerp_(gradient, 0.4)
            square.lerp_(gradient.square().mean(-1, keepdim=True), 0.1)
            size = step_size * (1 - (step - 1) / steps) * math.sqrt(1 - 0.9**step) / (1 - 0.6**step)
            code = code.detach().addcdiv(mean, square.sqrt() + 1e-12, value=-size)
    return code


class Dense(nn.Module):
    """`count` linear layers side by side, on inputs shaped (count, rows, width)."""

    def __init__(self, count: int, before: int, after: int, gain: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, before, after) * gain / math.sqrt(before))
        self.bias = nn.Parameter(torch.zeros(count, 1, after))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Generators(nn.Module):
    """`count` dense decoders side by side, from codes shaped (count, rows, latent) to flat samples.

    The last layer is linear, so that a distance to their output can be worked out in the layer before.
    """

    def __init__(self, count: int, latent: int, width: int, entries: int) -> None:
        super().__init__()
        if count * width * entries > _MOST_WEIGHTS:
            raise InputError(
                f"Generators for {entries:,} entries, {count:,} of them and {width} wide, are too large to fit. "
                "Use smaller inputs or a lower width."
            )
        self.body = nn.Sequential(Dense(count, latent, width), nn.SiLU(), Dense(count, width, width, 2), nn.SiLU())
        self.last = Dense(count, width, entries, 0.1)

    def forward(self, code: Tensor) -> Tensor:
        return self.last(self.body(code))

    def learn(self, lesson: Lesson, prior: float) -> float:
        """Fit each as a variational autoencoder's decoder, on its own class if there are several.

        The loss is the squared error plus the KL divergence at a weight of `prior` times the data's total variance.
        Returns that weight.
        """
        count, width, entries = self.last.weight.shape
        latent = self.get_parameter("body.0.weight").shape[1]
        sample = torch.cat([x.flatten(1) for x, _, _ in lesson[:_VARIANCE_SAMPLES].during(0, 0).batches("Fitting")])
        centre, weight = sample.mean(0), prior * max(float(sample.var(0, correction=0).sum()), 1e-12)
        encoder = nn.Sequential(Dense(count, entries, width, 2), nn.SiLU(), Dense(count, width, 2 * latent, 0.3))
        self.last.bias.data.copy_(centre)

        def loss(x: Tensor, y: Tensor, step: Step) -> Tensor:
            owner = y if count > 1 else torch.zeros_like(y)
            place = functional.one_hot(owner, count).cumsum(0).gather(1, owner[:, None])[:, 0] - 1
            dealt = x.new_zeros(count, int(place.max()) + 1, entries).index_put_((owner, place), x.flatten(1))
            mean, log_variance = encoder(dealt - centre).chunk(2, 2)
            log_variance = (log_variance - 2).clamp(-20, 10)
            error = (self(mean + torch.randn_like(mean) * (log_variance / 2).exp()) - dealt).square().sum(2)
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(2) / 2
            return (error / weight + divergence)[owner, place].mean()

        parameters = [*self.parameters(), *encoder.to(centre.device).parameters()]
        lesson.train(parameters, loss, samples=_SAMPLES, rate=_RATE, stage="Fitting", batch=128)
        return weight
