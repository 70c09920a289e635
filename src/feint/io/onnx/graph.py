"""ONNX nodes as a module: a list of steps, each one rule applied to named values."""

import inspect
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from feint.io.extras import require
from feint.io.onnx.file import OnnxFile, Outputs, align_rows, in_groups
from feint.io.onnx.rules import PLAIN, RULES

Batching = Literal["native", "stretched", "mapped"]
"""How a batch of any size runs. `native`: as the file says. `stretched`: the first length of each constant
shape grows with the batch. `mapped`: under `torch.vmap`, which suits every file and is slower."""


@dataclass(frozen=True)
class Step:
    op: str
    """A key of `RULES`."""
    inputs: dict[str, str]
    """The name of the value that goes to each parameter of the rule."""
    attributes: dict[str, Any]
    """The parameters that are known at load, as plain numbers and lists."""
    outputs: tuple[str, ...]


class Conversion(nn.Module):
    """Whatever does not depend on the input is computed at load, so every call sees the same weights."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self.input = file.input
        self.output = file.outputs[0] if len(file.outputs) == 1 else file.outputs
        self.shape, self.batch = file.shape, file.batch or 1
        self.batching: Batching = "native"
        self.steps: list[Step] = []
        constants = read_initializers(file)
        for node in file.nodes:
            step = convert_node(node, constants, file.opset)
            if all(name in constants for name in step.inputs.values()):
                apply_step(step, constants)
            else:
                self.steps.append(step)
        last_use = {name: place for place, step in enumerate(self.steps) for name in step.inputs.values()}
        last_use |= dict.fromkeys(file.outputs, len(self.steps))
        self.constants = {name: f"constant_{n}" for n, name in enumerate(last_use) if name in constants}
        """The buffer that holds each constant."""
        for name, buffer in self.constants.items():
            self.register_buffer(buffer, constants[name].contiguous())
        self._spent = [[name for name, use in last_use.items() if use == n] for n in range(len(self.steps))]
        # Empty, but it follows the module to another type or device.
        self.like: Tensor
        self.register_buffer("like", torch.empty(0, dtype=file.dtype), persistent=False)

    def run_batch(self, x: Tensor, batching: Batching) -> Outputs:
        """The outputs for a batch of any size."""

        def run_rows(rows: Tensor, stretch: int = 1) -> Outputs:
            return align_rows(self.run(rows, stretch), len(rows))

        def map_groups(groups: Tensor) -> Outputs:
            return {name: value.flatten(0, 1) for name, value in torch.vmap(run_rows)(groups).items()}

        x = x.to(self.like.dtype)
        if batching == "native":
            return run_rows(x)
        if batching == "stretched":
            return in_groups(lambda groups: run_rows(groups.flatten(0, 1), len(groups)), x, self.batch)
        return in_groups(map_groups, x, self.batch)

    def run(self, x: Tensor, stretch: int = 1) -> Outputs:
        """One pass, for an input of the shape that the file declares. The outputs keep their own shapes."""
        values = {name: getattr(self, buffer) for name, buffer in self.constants.items()}
        values[self.input] = x
        for step, spent in zip(self.steps, self._spent, strict=True):
            apply_step(step, values, stretch)
            for name in spent:
                del values[name]
        return {name: values[name] for name in ([self.output] if isinstance(self.output, str) else self.output)}


def select_convertible_outputs(file: OnnxFile) -> OnnxFile:
    """`file` with its `score_output`, and those other outputs for whose operations there are rules."""
    outputs = [
        name for name in file.outputs if name == file.score_output or all(map(_has_rule, file.find_nodes([name])))
    ]
    return replace(file, outputs=tuple(outputs))


def read_initializers(file: OnnxFile) -> dict[str, Tensor]:
    return {tensor.name: _tensor(tensor) for tensor in file.proto.graph.initializer}


def convert_node(node: Any, constants: dict[str, Tensor], opset: int) -> Step:
    """The step for `node`. Weights that it lays out anew are added to `constants`."""
    return _as_linear(_step(node, constants, opset), constants)


def _has_rule(node: Any) -> bool:
    return node.op_type in RULES and node.domain in ("", "ai.onnx", "ai.onnx.ml")


def apply_step(step: Step, values: dict[str, Tensor], stretch: int = 1) -> None:
    arguments = dict(step.attributes)
    if step.op == "Reshape" and (shape := arguments.get("shape")) and shape[0] > 0:
        arguments["shape"] = [shape[0] * stretch, *shape[1:]]
    listed = []
    for parameter, name in step.inputs.items():
        if parameter.isdecimal():
            listed.append(values[name])
        else:
            arguments[parameter] = values[name].tolist() if parameter in PLAIN else values[name]
    result = RULES[step.op](*listed, **arguments)
    values.update(zip(step.outputs, result if isinstance(result, tuple) else [result], strict=False))


def _step(node: Any, constants: dict[str, Tensor], opset: int) -> Step:
    if not _has_rule(node):
        raise NotImplementedError(f"no rule for the operation {node.op_type} at the node {node.output[0]!r}")
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    if node.op_type in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, "flattens": True} | attributes
    parameters = inspect.signature(RULES[node.op_type]).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] or [*map(str, range(len(node.input)))]
    if any(node.input[len(names) :]):
        raise NotImplementedError(f"no rule for {len(node.input)} inputs of {node.op_type} at {node.output[0]!r}")
    inputs = {}
    for parameter, name in zip(names, node.input, strict=False):
        if parameter in PLAIN and name in constants:
            attributes[parameter] = constants[name].tolist()
        elif name:
            inputs[parameter] = name
    return Step(node.op_type, inputs, attributes, tuple(node.output))


def _as_linear(step: Step, constants: dict[str, Tensor]) -> Step:
    """A product with a constant matrix as a linear layer, with its weight laid out once and for all."""
    weight, bias = (constants.get(step.inputs.get(name, "")) for name in "bc")
    options = step.attributes
    if step.op not in ("Gemm", "MatMul") or weight is None or weight.ndim != 2 or options.get("transA"):
        return step
    if "c" in step.inputs and (bias is None or bias.numel() != bias.shape[-1:].numel()):
        return step
    inputs = {"x": step.inputs["a"], "weight": f"{step.outputs[0]} weight"}
    weight = constants[inputs["weight"]] = options.get("alpha", 1) * (weight if options.get("transB") else weight.T)
    if bias is not None:
        inputs["bias"] = f"{step.outputs[0]} bias"
        constants[inputs["bias"]] = options.get("beta", 1) * bias.reshape(-1).expand(len(weight))
    return Step("Linear", inputs, {}, step.outputs)


def _attribute(attribute: Any) -> Any:
    if attribute.HasField("t"):
        return _tensor(attribute.t)
    value = require("onnx", "onnx").helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _tensor(proto: Any) -> Tensor:
    return torch.from_numpy(require("onnx", "onnx").numpy_helper.to_array(proto).copy())
