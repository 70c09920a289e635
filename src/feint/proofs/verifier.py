"""Whether an ONNX network can violate a VNN-LIB property."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError, brief
from feint.core.process_lock import lock_process_state
from feint.io.onnx.file import OnnxFile, read_file
from feint.io.onnx.graph import Conversion
from feint.io.onnx.nodes import check_nodes
from feint.io.onnx.runtime import Runtime
from feint.io.paths import at_home
from feint.proofs.arithmetic import use_ieee_arithmetic
from feint.proofs.claim import Claim, OutOfTime, Refuted, Task, check_deadline
from feint.proofs.graph import Graph, Unsupported
from feint.proofs.ladder import prove
from feint.proofs.region import Box
from feint.proofs.tracing import trace
from feint.proofs.vnnlib import MAX_INPUT_COUNT, Case, Property

_REMEDY = "Export the network without it."
_ROWS = 1024
"""The most constraints in one task, unless a single clause has more."""


@dataclass(frozen=True, repr=False)
class Verdict:
    answer: Literal["sat", "unsat", "unknown"]
    """`sat`: the property's constraints can be met, so the network is unsafe. `unsat`: they cannot."""
    seconds: float
    inputs: Sequence[float] | None = None
    """A counterexample, if the answer is `sat`."""
    outputs: Sequence[float] | None = None
    """What onnxruntime gives for it."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __repr__(self) -> str:
        """As VNN-COMP's tools write it."""
        named = (("X", self.inputs or ()), ("Y", self.outputs or ()))
        pairs = [f"({letter}_{at} {value!r})" for letter, values in named for at, value in enumerate(values)]
        return self.answer + ("\n(" + "\n ".join(pairs) + ")" if pairs else "")


@lock_process_state()
def verify(
    network: str | os.PathLike[str], property: str | os.PathLike[str], *, timeout: float = 300, seed: int = 0
) -> Verdict:
    """Decide whether any input meets the constraints of a VNN-LIB file on an ONNX network, within `timeout` seconds."""
    started = time.monotonic()
    if not isinstance(timeout, Real) or not timeout > 0:
        raise InputError(f"The timeout must be a number of seconds above 0, not {timeout!r}.")
    with torch.inference_mode(False), torch.no_grad(), use_ieee_arithmetic():
        net = _Network(read_file(at_home(network)))
        deadline = started + timeout
        try:
            cases = Property(at_home(property), net.inputs, net.outputs, partial(check_deadline, deadline)).cases
        except OutOfTime:
            return Verdict("unknown", time.monotonic() - started)
        graph = net.graph()

        def tasks() -> Iterator[Task]:
            """One at a time, since all their claims together may not fit in memory."""
            for case in cases:
                box = _box(case, graph)
                for part in _parts(case):
                    yield Task(graph, box, _claim(part, graph), partial(net.confirm, part), deadline, seed)

        try:
            for task in tasks():
                net.check(graph, task.region)
                task.attack(0)
            # After a case that stays open, a later one may still give a counterexample.
            proved = None not in [prove(task, branch=True) for task in tasks()]
        except Refuted:
            return Verdict("sat", time.monotonic() - started, *net.example)
        except OutOfTime:
            proved = False
    return Verdict("unsat" if proved else "unknown", time.monotonic() - started)


class _Network:
    """The file, as a function of one flat input. An axis that it leaves open has the length 1."""

    def __init__(self, file: OnnxFile) -> None:
        if file.score_output != file.proto.graph.output[0].name:
            raise InputError(
                f"{file.path} has its scores {file.score_output!r} after another output. Export them first."
            )
        self._file = replace(file, outputs=(file.score_output,))
        self._runtime = Runtime(self._file)
        self._shape = [size or 1 for size in (file.batch, *file.shape)]
        self.inputs = math.prod(self._shape)
        if self.inputs > MAX_INPUT_COUNT:
            raise InputError(
                f"{file.path} has {self.inputs:,} inputs, and a property can declare at most {MAX_INPUT_COUNT:,}. "
                "Export it with a smaller input."
            )
        try:
            self.outputs = len(self(torch.zeros(self.inputs)))
        except Exception as error:
            raise InputError(
                f"onnxruntime cannot run {file.path} ({brief(error)}). Export it with a fixed shape."
            ) from None
        self.example: tuple[list[float], list[float]] = ([], [])

    def __call__(self, x: Tensor) -> Tensor:
        return self._runtime.run(x.to(self._file.dtype).view(self._shape))[self._file.score_output].flatten()

    def graph(self) -> Graph:
        x = torch.zeros(1, self.inputs, dtype=self._file.dtype)
        try:
            module, name = Conversion(self._file), self._file.score_output
            check_nodes(self._file, x.view(self._shape))
            return trace(lambda x: module.run(x.to(self._file.dtype).view(self._shape))[name], x, remedy=_REMEDY)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"{self._file.path} cannot be verified ({brief(error)}). {_REMEDY}") from error

    def check(self, graph: Graph, box: Box) -> None:
        shares = torch.rand(4, self.inputs, generator=torch.Generator().manual_seed(0), dtype=graph.dtype)
        ours = graph(x := box.low.lerp(box.high, shares))
        theirs = torch.stack([self(row) for row in x]).to(ours)
        if not torch.allclose(
            ours, theirs, rtol=0, atol=1e-4 * float(theirs.nan_to_num().abs().max()) + 1e-6, equal_nan=True
        ):
            raise Unsupported(f"{self._file.path} cannot be verified, since onnxruntime reads it otherwise than feint.")

    def confirm(self, case: Case, x: Tensor) -> bool:
        """The constraints are checked in exact arithmetic, on onnxruntime's outputs."""
        low, high = (_inward(case, side, x.dtype) for side in (1, -1))
        # A box too thin to hold a number of the network's type stands for the number nearest to it.
        x = x.clamp(low, high).where(low <= high, _numbers(case.low, x.dtype))
        outputs = self(x)
        if not outputs.isfinite().all():
            return False
        self.example = x.tolist(), outputs.tolist()
        values = {f"Y_{at}": Fraction(value) for at, value in enumerate(self.example[1])}
        return any(all(row.holds(values) for row in clause) for clause in case.clauses)


def _numbers(values: Sequence[Fraction], dtype: torch.dtype) -> Tensor:
    return torch.tensor([float(value) for value in values], dtype=dtype)


def _inward(case: Case, side: int, dtype: torch.dtype) -> Tensor:
    """The first numbers of this type in the box, from below (1) or from above (-1)."""
    ends = case.low if side > 0 else case.high
    near = _numbers(ends, dtype)
    pairs = enumerate(zip(map(Fraction, near.tolist()), ends, strict=True))
    outside = [side * (value - end) < 0 or (at, value) in case.excluded for at, (value, end) in pairs]
    return near.nextafter(near.new_tensor(side * math.inf)).where(torch.tensor(outside), near)


def _box(case: Case, graph: Graph) -> Box:
    """Rounding its faces costs less than the allowance that bounds make for their input."""
    return Box(_numbers(case.low, graph.dtype)[None], _numbers(case.high, graph.dtype)[None])


def _parts(case: Case) -> Iterator[Case]:
    """The same box, with a few of the clauses at a time."""
    count = max(1, _ROWS // _width(case))
    return (replace(case, clauses=case.clauses[at : at + count]) for at in range(0, len(case.clauses), count))


def _width(case: Case) -> int:
    return max(1, *map(len, case.clauses))


def _claim(case: Case, graph: Graph) -> Claim:
    """Short clauses repeat a row. One with no rows is met everywhere."""
    width = _width(case)
    table = np.zeros((len(case.clauses), width, graph.nodes[-1].size + 1))
    for place, clause in enumerate(case.clauses):
        for at, row in enumerate(islice(cycle(clause), width)):
            for name, weight in row.sum.items():
                table[place, at, int(name[2:]) if name else -1] = float(weight)
    matrix, offset = (torch.tensor(part, dtype=graph.dtype) for part in (table[..., :-1], table[..., -1]))
    return Claim(matrix, offset - 4 * graph.precision * offset.abs())
