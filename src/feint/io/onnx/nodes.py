"""A comparison of every node with onnxruntime.

A check of the outputs is not enough: a difference can hide behind a ReLU that the trial inputs leave at zero.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from feint.io.onnx.file import OnnxFile
from feint.io.onnx.graph import apply_step, convert_node, read_initializers
from feint.io.onnx.session import open_node_session, to_tensor

_TOLERANCE = 1e-4


def check_nodes(file: OnnxFile, x: Tensor) -> None:
    """Raise `NotImplementedError` if a node's rule differs from onnxruntime, at the shapes that follow from `x`.

    Each node runs alone: on its own inputs, and with noise in place of those that depend on the values of `x`.
    """
    constants, generator = read_initializers(file), torch.Generator().manual_seed(0)
    values, data_dependent = {file.input: x.to(file.dtype)}, {file.input}
    last_use = {name: index for index, node in enumerate(file.nodes) for name in node.input}
    for index, node in enumerate(file.nodes):
        step = convert_node(node, constants, file.opset)
        inputs = {name: values[name] if name in values else constants[name] for name in node.input if name}
        session = open_node_session(node, {name: _to_array(value) for name, value in inputs.items()}, file.proto)
        varying = [name for name in inputs if name in data_dependent]
        # The node's own inputs come last, since its results go on to the next nodes.
        for trial in (*_generate_trials(inputs, varying, generator), inputs):
            expected = session.run(None, {name: _to_array(value) for name, value in trial.items()})
            results = {name: constants[name] for name in step.inputs.values() if name in constants} | trial
            apply_step(step, results)
            for name, output in zip(filter(None, node.output), expected, strict=True):
                if name in results and not _is_close(results[name], to_tensor(output)):
                    raise NotImplementedError(f"{node.op_type} differs from onnxruntime at the node {name!r}")
        is_constant = not any(name in values for name in inputs)
        (constants if is_constant else values).update({name: results[name] for name in node.output if name in results})
        if varying and node.op_type != "Shape":
            data_dependent.update(node.output)
        values = {name: value for name, value in values.items() if last_use.get(name, 0) > index}


def _generate_trials(
    inputs: dict[str, Tensor], varying: list[str], generator: torch.Generator
) -> Iterator[dict[str, Tensor]]:
    """`inputs` with the `varying` ones replaced by noise: standard, large, positive, and with ties and halves."""
    for transform in (torch.clone, lambda z: 8 * z, torch.abs, lambda z: (2 * z).round() / 2) if varying else ():
        trial = dict(inputs)
        for name in varying:
            noise = transform(torch.randn(inputs[name].shape, generator=generator))
            if inputs[name].is_floating_point():
                trial[name] = noise.to(inputs[name].dtype)
            elif inputs[name].dtype == torch.bool:
                trial[name] = noise > 0
        yield trial


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or expected.numel() == 0:
        return torch.equal(actual, expected)
    tolerance = max(_TOLERANCE, 16 * torch.finfo(expected.dtype).eps)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)


def _to_array(value: Tensor) -> Any:
    return value.contiguous().numpy()
