"""Passes through a model, in batches that fit, with failures kept to the rows that cause them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.failures import record_exception
from feint.core.model import Model

BatchLoss = Callable[[Tensor, slice], Tensor]
_LEAST_PADDED, _FINE_PADDING = 16, 128


@dataclass
class Oracle:
    """One way to ask a model: the user's own, or a twin of it that is faster or gives better gradients."""

    model: Model
    forward: Callable[[Tensor], Tensor]
    batch: int
    columns: int
    """The width of its scores."""
    tolerance: float = 0.0
    """How far a margin may be from the one that the user's own call would give."""
    draws: int = 1
    """How many passes each answer averages. More than one means that the model is random."""
    padded: bool = False
    """Whether batches are filled up to a few sizes. A GPU's libraries plan each layer afresh for every new size."""

    @classmethod
    def exact(cls, model: Model) -> Oracle:
        """The user's model, untouched."""
        return cls(model, model, model.batch, model.columns)

    def scores(self, x: Tensor) -> Tensor:
        """The scores of each row: NaN where the model raised."""
        with torch.no_grad():
            return self._batched(x, None)[0]

    def gradient(self, x: Tensor, loss: BatchLoss) -> tuple[Tensor, Tensor]:
        """The scores, and the gradient of `loss(scores of some rows, those rows)`. It may hold NaN."""
        with torch.enable_grad():
            scores, gradient = self._batched(x, loss)
        return scores, gradient

    def gradients(self, x: Tensor, losses: BatchLoss, count: int) -> tuple[Tensor, Tensor]:
        """As `gradient`, for `count` columns of losses on one forward pass: shaped (rows, count, ...)."""
        gradients, inputs = x.new_zeros(len(x), count, *x.shape[1:]), [x]

        def forward(part: Tensor) -> Tensor:
            inputs[0] = part
            return self.forward(part)

        def last(scores: Tensor, rows: slice) -> Tensor:
            *firsts, final = losses(scores, rows).unbind(1)
            for column, loss in enumerate(firsts):
                (gradient,) = torch.autograd.grad(loss.sum(), inputs, retain_graph=True)
                gradients[rows, column].add_(gradient[: len(loss)], alpha=1 / self.draws)
                self.model.cost.backward += len(loss)
            return final

        watched = replace(self, forward=forward)
        scores, gradients[:, -1] = watched.gradient(x, last)
        self.batch = watched.batch
        return scores, gradients

    def _batched(self, x: Tensor, loss: BatchLoss | None) -> list[Tensor]:
        parts, start, size = [], 0, self.batch
        while start < len(x):
            rows = slice(start, min(start + size, len(x)))
            count = rows.stop - start
            try:
                parts.append(self._pass(x[rows], rows, loss))
            except Exception as error:
                if count > 1:
                    size = count // 2
                    self.batch = size if out_of_memory(error) else self.batch
                    continue
                if out_of_memory(error):
                    raise InputError("The model runs out of memory on a single sample.") from error
                record_exception(error)
                parts.append(self._failure(x[rows], loss))
            start, size = rows.stop, min(2 * size, self.batch)
        if not parts:
            return self._failure(x, loss)
        return parts[0] if len(parts) == 1 else [torch.cat(column) for column in zip(*parts, strict=True)]

    def _pass(self, x: Tensor, rows: slice, loss: BatchLoss | None) -> list[Tensor]:
        if self.draws == 1:
            return self._draw(x, rows, loss)
        totals = self._draw(x, rows, loss)
        for _ in range(self.draws - 1):
            totals = [total + part for total, part in zip(totals, self._draw(x, rows, loss), strict=True)]
        return [total / self.draws for total in totals]

    def _draw(self, x: Tensor, rows: slice, loss: BatchLoss | None) -> list[Tensor]:
        if loss is None:
            return [self._ask(x).detach()]
        x = x.detach().requires_grad_()
        scores = self._ask(x)
        (gradient,) = torch.autograd.grad(loss(scores, rows).sum(), x)
        self.model.cost.backward += len(x)
        # Callers work in place, and the gradient of a sum is one number seen through every entry.
        return [scores.detach(), gradient.contiguous() if 0 in gradient.stride() else gradient]

    def _ask(self, x: Tensor) -> Tensor:
        # One row goes alone, so that its failure is its own.
        if not self.padded or len(x) == 1 or (size := min(_padded_size(len(x)), self.batch)) <= len(x):
            return self.forward(x)
        filler = x.detach()[:1].expand(size - len(x), *x.shape[1:])
        return self.forward(torch.cat([x, filler]))[: len(x)]

    def _failure(self, x: Tensor, loss: BatchLoss | None) -> list[Tensor]:
        scores = torch.full((len(x), self.columns), torch.nan, device=x.device)
        return [scores] if loss is None else [scores, torch.zeros_like(x)]


def _padded_size(rows: int) -> int:
    power = max(_LEAST_PADDED, 1 << (rows - 1).bit_length())
    return power * 3 // 4 if power >= _FINE_PADDING and rows <= power * 3 // 4 else power


def out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in text for phrase in ("out of memory", "can't allocate memory")
    )
