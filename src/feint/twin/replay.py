"""CUDA graphs for a twin. On a small batch, a GPU spends most of a pass waiting for Python to launch kernels."""

import gc
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from feint.core.model import Model
from feint.twin.soft import Softness
from feint.twin.tape import Forward

_EAGER_PASSES = 2
"""A graph costs a few passes to make, so a shape must come this often first."""
_PASSES_PER_CHECK = 32
"""A graph reads fixed addresses, and a model may replace the tensors that it keeps there."""

_Key = tuple[torch.Size, torch.dtype, bool, bool]


@dataclass(frozen=True)
class _Graphs:
    """The passes for one shape, and the tensors that they read and write."""

    forward: torch.cuda.CUDAGraph
    x: Tensor
    scores: Tensor
    backward: torch.cuda.CUDAGraph | None = None
    outer: Tensor | None = None
    gradient: Tensor | None = None


class Replayed:
    """`twin`, with passes of up to `most_rows` replayed from graphs. The model must not be random.

    A graph runs the kernels that the twin would, so the results do not depend on when it is made.
    """

    def __init__(self, twin: Forward, model: Model, softness: Softness, most_rows: int) -> None:
        self._twin, self._model, self._softness, self._most_rows = twin, model, softness, most_rows
        self._graphs: dict[_Key, _Graphs] = {}
        self._uses: Counter[_Key] = Counter()
        self._value = torch.zeros((), device=model.device)
        self._stream, self._pool = torch.cuda.Stream(model.device), torch.cuda.graph_pool_handle()
        self._revision, self._possible = softness.revision, True
        self.replays = 0

    def __call__(self, x: Tensor) -> Tensor:
        softness, wanted = self._softness, x.requires_grad and torch.is_grad_enabled()
        if len(x) > self._most_rows or softness.measuring:
            return self._twin(x)
        if softness.revision != self._revision:
            self._graphs, self._pool, self._revision = {}, torch.cuda.graph_pool_handle(), softness.revision
        key = x.shape, x.dtype, wanted, wanted and softness.value > 0
        self._uses[key] += 1
        due = self._uses[key] % _PASSES_PER_CHECK == 0 if key in self._graphs else self._uses[key] > _EAGER_PASSES
        if self._possible and due:
            self._check(key, x)
        if not (self._possible and key in self._graphs):
            with softness.held_in(torch.full_like(self._value, softness.value)):
                return self._twin(x)
        self._model.cost.forward += len(x)
        return _Replay.apply(x, self, self._graphs[key], softness.value)

    def replay(self, graphs: _Graphs, x: Tensor, softness: float) -> None:
        graphs.x.detach().copy_(x)
        self._value.fill_(softness)
        graphs.forward.replay()
        self.replays += 1

    def _check(self, key: _Key, x: Tensor) -> None:
        """Make the graphs for `key` if there are none, and give up on all unless they repeat an eager pass."""
        x, other = (inputs.requires_grad_(key[2]) for inputs in (x.detach().clone(), x.detach().flip(0)))
        counted, current = self._model.cost.forward, torch.cuda.current_stream(x.device)
        self._stream.wait_stream(current)
        try:
            with (
                torch.cuda.stream(self._stream),
                torch.autocast("cuda", enabled=False, cache_enabled=False),  # a graph would outlive the cached weights
                self._softness.held_in(self._value.fill_(self._softness.value)),
            ):
                with _no_waiting():  # this pass also sets the libraries up on the stream
                    expected = _answers(self._twin, other)
                if key not in self._graphs:
                    with self._recording() as forward:
                        scores = self._twin(x)
                    self._graphs[key] = self._with_backward(forward, x, scores)
                found = _answers(lambda x: _Replay.apply(x, self, self._graphs[key], self._softness.value), other)
                self._possible = all(map(_agree, found, expected, strict=True))
        except Exception:  # a model that reads values on the host, or cannot spare the memory, runs as it is
            self._possible = False
        current.wait_stream(self._stream)
        self._model.cost.forward = counted

    def _with_backward(self, forward: torch.cuda.CUDAGraph, x: Tensor, scores: Tensor) -> _Graphs:
        if not x.requires_grad:
            return _Graphs(forward, x, scores)
        outer = torch.zeros_like(scores)
        with self._recording() as backward:
            # The graph is retained so that this pass overwrites nothing that a second one would read.
            (gradient,) = torch.autograd.grad((scores * outer).sum(), x, retain_graph=True)
        return _Graphs(forward, x, scores.detach(), backward, outer, gradient)

    @contextmanager
    def _recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        # `torch.cuda.graph` would empty the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as finish:
            if gc.isenabled():  # to destroy an old graph would void this one
                gc.disable()
                finish.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            finish.callback(graph.capture_end)
            yield graph


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owner: Replayed, graphs: _Graphs, softness: float) -> Tensor:
        owner.replay(graphs, x, softness)
        ctx.save_for_backward(x)
        ctx.owner, ctx.graphs, ctx.softness, ctx.replays = owner, graphs, softness, owner.replays
        return graphs.scores.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None, None]:
        graphs = ctx.graphs
        if ctx.owner.replays != ctx.replays:  # the graphs share their memory, so a later pass has overwritten this one
            ctx.owner.replay(graphs, ctx.saved_tensors[0], ctx.softness)
            ctx.replays = ctx.owner.replays
        graphs.outer.copy_(outer)
        graphs.backward.replay()
        return graphs.gradient.clone(), None, None, None


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise where the host would wait for the GPU, which a graph cannot do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _answers(forward: Forward, x: Tensor) -> list[Tensor]:
    scores = forward(x)
    return [scores.detach(), *(torch.autograd.grad(scores.square().sum(), x) if x.requires_grad else ())]


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= 0.01 * expected.norm())
