"""What an ONNX file declares: its one input, its outputs, and the nodes between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.io.extras import fetching, require

DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
}
_FLOATS = (1, 10, 11)
_STRING = 8

type Outputs = dict[str, Tensor]
"""By name, in the file's order."""


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    proto: Any
    input: str
    outputs: tuple[str, ...]
    """The numeric ones, in the file's order."""
    score_output: str
    """The one that is likeliest to hold scores. A conversion must cover at least this one."""
    batch: int | None
    """The number of rows, if the file fixes it."""
    shape: tuple[int | None, ...]
    """The shape of one sample, with None for a length that the file leaves open."""
    dtype: torch.dtype
    opset: int

    @cached_property
    def nodes(self) -> list[Any]:
        """Those that `outputs` depend on, in the order in which they run."""
        return self.find_nodes(self.outputs)

    def find_nodes(self, outputs: Iterable[str]) -> list[Any]:
        needed, nodes = set(outputs), []
        for node in reversed(self.proto.graph.node):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        return nodes[::-1]


def read_file(path: Path) -> OnnxFile:
    onnx = require("onnx", "onnx")
    with fetching(str(path), "Check the path, and keep any external weights beside the file."):
        proto = onnx.load(path)
    graph = proto.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    if inputs and not graph.output:
        raise InputError(f"{path} has no output. Export the model with its scores as one.")
    if len(inputs) != 1:
        raise InputError(f"{path} has {len(inputs)} inputs. Export the model with one: a batch of samples.")
    declared = inputs[0].type.tensor_type
    if declared.elem_type not in _FLOATS:
        raise InputError(f"{path} does not take floating-point inputs. Export it with a float32 input.")
    sizes = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim] or [None]
    # scikit-learn's models give labels first, and then probabilities as a sequence of maps.
    numeric = [value for value in graph.output if _is_numeric(value.type)] or graph.output[:1]
    scores = [
        value.name
        for value in numeric
        if value.type.tensor_type.elem_type in _FLOATS or value.type.HasField("sequence_type")
    ]
    outputs = tuple(dict.fromkeys(value.name for value in numeric))
    score_output = "logits" if "logits" in scores else scores[0] if scores else outputs[0]
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=13)
    dtype = DTYPES[declared.elem_type]
    return OnnxFile(path, proto, inputs[0].name, outputs, score_output, sizes[0], tuple(sizes[1:]), dtype, opset)


def _is_numeric(declared: Any) -> bool:
    if declared.HasField("sequence_type"):
        return bool(declared.sequence_type.elem_type.HasField("map_type"))
    return bool(declared.tensor_type.elem_type != _STRING)


def as_declared(x: Tensor, shape: tuple[int | None, ...]) -> Tensor:
    """`x` with the axes of length 1 that the file declares. Any other shape is an error."""
    if [size for size in x.shape[1:] if size != 1] == [size for size in shape if size != 1]:
        return x.reshape(len(x), *filter(None, shape))
    if shape and (x.ndim != len(shape) + 1 or any(b and a != b for a, b in zip(x.shape[1:], shape, strict=True))):
        raise ValueError(f"the ONNX file takes samples shaped {shape}")
    return x


def in_groups(run: Callable[[Tensor], Outputs], x: Tensor, size: int) -> Outputs:
    """Call `run` on whole groups of `size` rows, shaped (groups, size, ...). It returns all their rows."""
    spare = -len(x) % size
    padded = torch.cat([x, x[:1].expand(spare, *x.shape[1:])]) if spare else x
    return {name: value[: len(x)] for name, value in run(padded.unflatten(0, (-1, size))).items()}


def align_rows(outputs: Outputs, row_count: int) -> Outputs:
    """Each output with a first axis of length `row_count`. A scalar, such as a loss, is repeated for every row."""

    def align(value: Tensor) -> Tensor:
        if value.shape[:1] == (row_count,):
            return value
        return value.reshape(row_count, -1) if value.numel() != 1 else value.reshape(1, 1).repeat(row_count, 1)

    return {name: align(value) for name, value in outputs.items()}


def pack_outputs(outputs: Outputs) -> Tensor | Outputs:
    """A file's only output as a matrix, and several as they are."""
    first, *others = outputs.values()
    return outputs if others else first.reshape(len(first), -1)
