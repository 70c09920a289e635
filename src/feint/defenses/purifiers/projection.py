"""Projection on the range of a generator."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from feint import io
from feint.core.errors import InputError, brief
from feint.core.goal import Goal
from feint.core.losses import cross_entropy
from feint.core.rows import length, spread, unit
from feint.core.threat import Bounds, Threat
from feint.defenses.fitted.base import Fitted
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.purifiers.latent import Generators, descend
from feint.defenses.settings import whole
from feint.defenses.stack import Classifier
from feint.twin.sealed import sealed

_CANDIDATES, _CANDIDATE_ENTRIES = 512, 1 << 24
_PRIOR = 0.002
_STEP_SIZE = 0.5
_NUDGE, _NUDGE_STEP_SIZE = 0.03, 0.15
_SEARCH_STEPS, _SEARCH_PRICES = 40, (100.0, 10.0)


class DefenseGAN(Fitted):
    """Replace the input with the nearest output of a generator (Samangouei et al. 2018; Ilyas et al. 2017).

    Give your own `generator`, as a module or as `file.py:name`, with the `latent` size or shape of its standard
    normal codes and the `bounds` of its outputs. That needs no fitting. Otherwise `fit` makes one, `width` wide:
    the decoder of a variational autoencoder, which unlike the papers' GANs is ready in seconds.

    The paper takes 200 steps from 10 random codes. This takes `steps` of Adam from the `restarts` nearest of 512
    fixed codes, so its answers repeat. Gradients are those of a projection on the generator's tangent space
    (BPDA), and `evaluate` also searches the latent space for wrong answers near the input.
    """

    paper = "Samangouei et al. 2018"
    needs_threat = False
    any_model = True

    codes: Tensor
    samples: Tensor

    def __init__(
        self,
        generator: nn.Module | str | None = None,
        latent: int | Sequence[int] = 32,
        steps: int = 30,
        restarts: int = 2,
        width: int = 128,
        bounds: Bounds = (0, 1),
    ) -> None:
        super().__init__()
        is_shape = isinstance(latent, Sequence) and len(latent) > 0
        sizes = [whole(self, "latent", size, 1) for size in (latent if is_shape else [latent])]  # type: ignore[union-attr]
        self.latent = tuple(sizes) if len(sizes) > 1 else sizes[0]
        self.steps, self.restarts = whole(self, "steps", steps, 1), whole(self, "restarts", restarts, 1)
        self.width, self._code, self._own = whole(self, "width", width, 1), sizes, generator is None
        if generator is not None:
            self._adopt(io.load_model(generator, bounds=bounds))

    def forward(self, x: Tensor) -> Tensor:
        return sealed(x, lambda x: _Projection.apply(x, self))

    def propose(self, x: Tensor, goal: Goal, threat: Threat, model: Classifier) -> Iterator[Tensor]:
        """The moves along the generator's range that meet the goal, at a high and at a low price on distance."""
        start = self.invert(x)
        with torch.no_grad():
            near = self._generate(start)
            lead = goal.gain(model(near.clamp(0, 1))).abs().median().clamp_min(1e-12)

        def loss(price: float, code: Tensor) -> Tensor:
            output = self._generate(code)
            return price * _error(output, near) - (cross_entropy(model(output.clamp(0, 1)), goal) / lead).clamp_max(1)

        for price in _SEARCH_PRICES:
            codes = descend(partial(loss, price), start, _SEARCH_STEPS, _STEP_SIZE / 2)
            # Twice the move, since the budget will cut off its largest entries.
            yield (x + 2 * (self._generate(codes) - near)).clamp(0, 1)

    def invert(self, x: Tensor) -> Tensor:
        """The code of the nearest output that the descent finds for each row."""
        with torch.inference_mode(False), torch.no_grad():
            x = x.detach().clone().float()
            distances = self.samples.square().sum(1) - 2 * x.flatten(1) @ self.samples.T
            nearest = distances.topk(min(self.restarts, len(self.codes)), largest=False).indices
            targets = x.repeat_interleave(nearest.shape[1], 0)
            codes = self._approach(targets, self.codes[nearest.flatten()], self.steps, _STEP_SIZE)
            best = _error(self._generate(codes), targets).view(nearest.shape).argmin(1)
            return codes.unflatten(0, nearest.shape)[torch.arange(len(x), device=x.device), best]

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self._own:
            raise InputError(
                "A file cannot hold the code of your own generator, and with one there is nothing to save.\n"
                "On the command line, use --defense defensegan:generator=file.py:name,latent=SIZE."
            )
        super().save(path)

    def train(self, mode: bool = True) -> Self:
        # Batch norm in a user's generator would tie the rows together.
        return super().train(False)

    def _approach(self, x: Tensor, codes: Tensor, steps: int, step_size: float) -> Tensor:
        return descend(lambda code: _error(self._generate(code), x), codes, steps, step_size)

    def _generate(self, code: Tensor) -> Tensor:
        if self._own:
            return self.decoder(code[None])[0].view(-1, *self.facts["shape"])
        low, high = self._bounds
        return (self.decoder(code.view(-1, *self._code)) - low) / (high - low)

    def _adopt(self, generator: Any) -> None:
        net, self._bounds = copy.deepcopy(generator.net), generator.bounds
        self.decoder: Callable[[Tensor], Tensor] = net.float() if isinstance(net, nn.Module) else net
        self.requires_grad_(False).eval()
        device = next((tensor.device for tensor in generator.tensors()), torch.device("cpu"))
        try:
            with torch.no_grad():
                shape = self._generate(torch.zeros(2, math.prod(self._code), device=device)).shape[1:]
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The generator fails on codes shaped {self.latent} ({brief(error)}). Check latent."
            ) from None
        self.facts = {"shape": list(shape), "signature": []}
        self._draw_starts(device)
        if self.samples.min() < -0.25 or self.samples.max() > 1.25:
            raise InputError(
                f"The generator's outputs leave {self._bounds}. Give their bounds, such as bounds=(-1, 1)."
            )

    def _draw_starts(self, device: torch.device) -> None:
        count = min(max(_CANDIDATE_ENTRIES // math.prod(self.facts["shape"]), 16), _CANDIDATES)
        with torch.inference_mode(False), torch.no_grad():
            codes = torch.randn(count, math.prod(self._code), generator=torch.Generator().manual_seed(0)).to(device)
            samples = torch.cat([self._generate(part).flatten(1) for part in codes.split(16)])
        self._keep({"codes": codes, "samples": samples})

    def _build(self) -> None:
        self.decoder = Generators(1, math.prod(self._code), self.width, math.prod(self.facts["shape"]))

    def _learn(self, lesson: Lesson, held_out: Lesson | None) -> None:
        if not self._own:
            raise InputError("DefenseGAN has your generator, so there is nothing to fit. Use it as it is.")
        self._build()
        assert isinstance(self.decoder, Generators)
        self.decoder.to(lesson.model.device).learn(lesson, _PRIOR)
        self._draw_starts(lesson.model.device)


class _Projection(torch.autograd.Function):
    """A projection's Jacobian is symmetric, so the gradient is how far its output follows a nudge that way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, defense: DefenseGAN) -> Tensor:
        ctx.defense, ctx.codes = defense, defense.invert(x)
        ctx.output = defense._generate(ctx.codes)
        return ctx.output.clamp(0, 1)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        defense, output = ctx.defense, ctx.output
        outer, reach = outer * ((output > 0) & (output < 1)), _NUDGE * math.sqrt(output[0].numel())
        with torch.autocast(outer.device.type, enabled=False):
            codes = defense._approach(output + reach * unit(outer), ctx.codes, defense.steps // 2 + 1, _NUDGE_STEP_SIZE)
            return (defense._generate(codes) - output) * spread(length(outer) / reach, outer), None


def _error(output: Tensor, x: Tensor) -> Tensor:
    return (output - x).flatten(1).square().mean(1)
