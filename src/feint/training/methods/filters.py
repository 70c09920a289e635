"""Growing and pruning a network's filters. One that is out has zero weights, so the architecture stays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.modes import evaluating
from feint.core.rows import spread
from feint.training.batch import Batch, select
from feint.training.method import Course, Method, Stage, under
from feint.training.methods.anatomy import CONVOLUTIONS, Anatomy, hooked
from feint.training.methods.committee import members_of

_FISHER_SAMPLES, _FISHER_BATCH = 512, 64


@dataclass(frozen=True)
class _Bank:
    """A convolution's filters: the module that gives their output, and each parameter that has a row for each."""

    last: nn.Module
    tensors: list[Tensor]

    def __len__(self) -> int:
        return len(self.tensors[0])


@dataclass(eq=False)
class _Masked(Method, ABC):
    """Works on the convolutions that `layer` names, with commas between them; by default on every hidden one."""

    paper = "a NIPS 2018 challenge proposal"
    stage = Stage.DATA
    roles = ("choice of filters",)

    layer: str | None = None
    until: float = 0.6
    rounds: int = 4

    def __post_init__(self) -> None:
        self.require("until", 1e-6, 1)
        self.require("rounds", 1, whole=True)
        self._round: int
        self._banks: list[_Bank]
        self._tensors: dict[str, Tensor]
        self._forget()

    def build(self, net: nn.Module, x: Tensor) -> nn.Module:
        self._forget()
        return net

    def start(self, course: Course) -> None:
        self._find(course.sample(2))

    def transform(self, batch: Batch) -> Batch:
        if not self._banks:
            self._find(batch)
        # A validation step has no gradients, and its default share would end the schedule at once.
        if torch.is_grad_enabled() and (due := self._due(batch.share)) > self._round:
            self._round = due
            self._advance(batch, due / self.rounds)
        self.after_step(batch.net)
        return batch

    @torch.no_grad()
    def after_step(self, net: nn.Module) -> None:
        for at, bank in enumerate(self._banks):
            if (mask := self._tensors.get(f"mask.{at}")) is not None:
                for tensor in bank.tensors:
                    tensor.mul_(spread(mask.to(tensor), tensor))

    def settled(self, share: float) -> bool:
        return self._round == self.rounds

    def state(self) -> dict[str, Tensor]:
        return {"round": torch.tensor(self._round), **{f"kept.{name}": t for name, t in self._tensors.items()}}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._round, self._tensors = int(state["round"]), under("kept.", state)

    @abstractmethod
    def _advance(self, batch: Batch, progress: float) -> None:
        """Set the masks for when this share of the rounds is done."""

    def _due(self, share: float) -> int:
        return min(math.floor(self.rounds * share / self.until + 1e-9), self.rounds)

    def _forget(self) -> None:
        self._round, self._banks, self._tensors = -1, [], {}

    def _find(self, batch: Batch) -> None:
        for member in members_of(batch.net):
            anatomy = Anatomy(member, lambda: batch.forward(batch.x[:2]))
            visits = list(anatomy.hidden.values()) if self.layer is None else anatomy.layers(self.layer)
            convolutions = [visit for visit in visits if isinstance(visit.module, CONVOLUTIONS)]
            if not convolutions or (self.layer is not None and len(convolutions) < len(visits)):
                names = ", ".join([n for n, v in anatomy.hidden.items() if isinstance(v.module, CONVOLUTIONS)][:12])
                raise InputError(
                    f"{type(self).__name__} works on hidden convolutions. The model has: {names or 'none'}."
                )
            for visit in convolutions:
                # A norm's shift would bring back a filter that is out, as a constant.
                after = anatomy.follower(visit)
                modules = [visit.module, *([after.module] if after and "Norm" in type(after.module).__name__ else [])]
                tensors = [p for module in modules for p in module.parameters() if len(p) == visit.output.shape[1]]
                self._banks.append(_Bank(modules[-1], list(tensors)))


@dataclass(eq=False)
class Growing(_Masked):
    """Start each convolution with a `fraction` of its filters, and add the rest in `rounds` by the share `until`.

    A proposal from the notes of a team in the NIPS 2018 Adversarial Vision Challenge. A filter joins with the
    weights that it had at the start. `layer` names the convolutions, with commas between them, if not all.
    """

    fraction: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("fraction", 1e-6, 1)

    @torch.no_grad()
    def _advance(self, batch: Batch, progress: float) -> None:
        for at, bank in enumerate(self._banks):
            count = math.ceil(len(bank) * (self.fraction + (1 - self.fraction) * progress) - 1e-9)
            before = int(self._tensors.get(f"mask.{at}", torch.ones(len(bank))).sum())
            for number, tensor in enumerate(bank.tensors):
                first = self._tensors.setdefault(f"first.{at}.{number}", tensor.clone())
                tensor[before:count] = first[before:count].to(tensor)
            self._tensors[f"mask.{at}"] = torch.arange(len(bank), device=batch.x.device) < count


@dataclass(eq=False)
class Pruning(_Masked):
    """Remove the `fraction` of each convolution's filters with least Fisher information, in `rounds` by `until`.

    A proposal from the notes of a team in the NIPS 2018 Adversarial Vision Challenge, after Kirkpatrick et al.
    2017. The information is that about a factor on the filter's output (Theis et al. 2018), from 512 training
    samples, or in your own loop from the batch. `layer` names the convolutions, with commas between them, if not all.
    """

    fraction: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("fraction", 0, 1)

    def _forget(self) -> None:
        super()._forget()
        self._sample: Callable[[int], Batch] | None = None

    def start(self, course: Course) -> None:
        super().start(course)
        self._sample = course.sample

    def information(self, batch: Batch) -> list[Tensor]:
        """For each convolution, the Fisher information of each filter."""
        if not self._banks:
            self._find(batch)
        gates: dict[nn.Module, Tensor] = {}
        totals = [torch.zeros(len(bank), device=batch.x.device) for bank in self._banks]

        def gate(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            gates[module] = output.new_ones(output.shape[:2], requires_grad=True)
            return output * spread(gates[module], output)

        layers = [bank.last for bank in self._banks]
        for rows in np.array_split(np.arange(len(batch.x)), math.ceil(len(batch.x) / _FISHER_BATCH)):
            part = select(batch, rows)
            with hooked(layers, gate), evaluating(batch.net), torch.enable_grad():
                answers = part.clean_logits.log_softmax(1)
                # With random signs, one pass gives an unbiased estimate of the expectation over all classes.
                signs = 2 * part.random("fisher").integers(2, answers.shape[1]) - 1
                total = (answers * (answers.detach() / 2).exp() * signs).sum()
                gradients = torch.autograd.grad(total, [gates[layer] for layer in layers], materialize_grads=True)
            for at, gradient in enumerate(gradients):
                totals[at] += gradient.float().square().sum(0) / len(batch.x)
        return totals

    def _advance(self, batch: Batch, progress: float) -> None:
        if progress == 0:
            return
        for at, worth in enumerate(self.information(self._sample(_FISHER_SAMPLES) if self._sample else batch)):
            mask = self._tensors.get(f"mask.{at}", torch.ones_like(worth, dtype=torch.bool)).to(worth.device)
            count = min(round(len(worth) * self.fraction * progress), len(worth) - 1)
            self._tensors[f"mask.{at}"] = mask.index_fill(0, worth.where(mask, -1).argsort(stable=True)[:count], False)
