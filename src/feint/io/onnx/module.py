"""An ONNX file as a module whose values are onnxruntime's, and whose gradients are those of a checked conversion."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from feint.core.errors import InputError, brief
from feint.io.onnx.file import OnnxFile, Outputs, as_declared, pack_outputs
from feint.io.onnx.graph import Batching, Conversion, select_convertible_outputs
from feint.io.onnx.nodes import check_nodes
from feint.io.onnx.runtime import Runtime
from feint.twin.tape import Tape

_SIDES = (64, 224, 32, 28)
"""Lengths to try at load for axes that the file leaves open."""
_MAX_PROBE_ENTRIES = 1 << 25


class Graph(Conversion):
    """Only an optimized forward or a trace sees the conversion's own values, since they intercept its operations.

    The conversion is compared with onnxruntime once for each shape of sample. At a shape where they differ,
    onnxruntime runs alone, so there are no gradients and no certificates.
    """

    __slots__ = ("_batchings", "_runtime")  # out of a fingerprint's sight

    def __init__(self, runtime: Runtime) -> None:
        """Raise if the file cannot be converted at its declared shape, with a trial length for each open axis."""
        super().__init__(select_convertible_outputs(runtime.file))
        self._runtime = runtime
        shape = _find_trial_shape(runtime)
        self.batching = _verify_conversion(self, runtime, shape)
        self._batchings: dict[tuple[int, ...], Batching | Exception] = {shape: self.batching}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in Graph.__slots__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._batchings, self._runtime = (state.pop(name) for name in Graph.__slots__)
        super().__setstate__(state)

    def forward(self, x: Tensor) -> Tensor | Outputs:
        modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
        is_intercepted = torch._C._are_functorch_transforms_active() or not all(isinstance(m, Tape) for m in modes)
        needs_conversion = is_intercepted or bool(modes) or (torch.is_grad_enabled() and x.requires_grad)
        x = as_declared(x, self.shape)
        if not needs_conversion or isinstance(batching := self._get_batching(tuple(x.shape[1:])), Exception):
            return pack_outputs(self._run_onnxruntime(x))
        outputs, names = self.run_batch(x, batching), self._runtime.file.outputs
        if not is_intercepted or len(outputs) < len(names):
            with _suspend_interception():
                for name, value in self._run_onnxruntime(x).items():
                    if name not in outputs:
                        outputs[name] = value
                    elif not is_intercepted:
                        outputs[name].data = value.to(outputs[name].dtype).reshape_as(outputs[name])
        return pack_outputs({name: outputs[name] for name in names})

    def _run_onnxruntime(self, x: Tensor) -> Outputs:
        return {name: value.to(x.device) for name, value in self._runtime.run_batch(x).items()}

    def _get_batching(self, shape: tuple[int, ...]) -> Batching | Exception:
        """How the conversion runs samples of `shape`, or why it cannot."""
        if shape not in self._batchings:
            try:
                with _suspend_interception():
                    # This module may be on another device, or in another type.
                    conversion = Conversion(select_convertible_outputs(self._runtime.file))
                    self._batchings[shape] = _verify_conversion(conversion, self._runtime, shape)
            except Exception as error:  # whatever went wrong, the file still runs in onnxruntime
                self._batchings[shape] = NotImplementedError(f"{error}, on samples shaped {shape}")
        return self._batchings[shape]


def list_conversion_errors(net: object) -> list[str]:
    """Why the ONNX files within `net` ran in onnxruntime alone, on the shapes that they have been given."""
    graphs = [module for module in net.modules() if isinstance(module, Graph)] if isinstance(net, nn.Module) else []
    return [brief(error) for graph in graphs for error in graph._batchings.values() if isinstance(error, Exception)]


@contextmanager
def _suspend_interception() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        _disable_current_modes(),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        yield


def _find_trial_shape(runtime: Runtime) -> tuple[int, ...]:
    for side in _SIDES:
        shape = tuple(size or side for size in runtime.file.shape)
        if math.prod(shape) * (runtime.file.batch or 1) > _MAX_PROBE_ENTRIES:
            continue
        try:
            runtime(torch.zeros(1, *shape))
        except Exception:  # the model does not take this size
            continue
        return shape
    raise InputError("onnxruntime takes none of the trial inputs")


@torch.no_grad()
def _verify_conversion(conversion: Conversion, runtime: Runtime, shape: tuple[int, ...]) -> Batching:
    """The first way of batching under which `conversion` agrees with onnxruntime on samples of `shape`, or an error."""
    file = select_convertible_outputs(runtime.file)
    # The rows are unlike each other, so that mixed-up rows show.
    noise = torch.rand(5, *shape, generator=torch.Generator().manual_seed(0))
    x = torch.stack([noise[0], noise[1] ** 8, noise[2].round(), noise[3] / 8, 4 * noise[4] - 2])
    check_nodes(file, x[:1].expand(file.batch or 1, *shape))
    row_outputs = [runtime.run_batch(row) for row in x.split(1)]
    expected = {name: torch.cat([outputs[name] for outputs in row_outputs]) for name in file.outputs}
    batchings: list[Batching] = ["stretched", "mapped"] if file.batch else ["native", "stretched", "mapped"]
    failure: Exception = ValueError("its answers differ from onnxruntime's")
    for batching in batchings:
        try:
            if all(
                _outputs_agree(actual, expected[name][:row_count], file, name)
                for row_count in (len(x), 1)
                for name, actual in conversion.run_batch(x[:row_count], batching).items()
            ):
                return batching
        except Exception as error:  # the next way may take a batch
            failure = error
    raise failure


def _outputs_agree(actual: Tensor, expected: Tensor, file: OnnxFile, name: str) -> bool:
    actual, expected = (value.reshape(len(value), -1) for value in (actual, expected))
    if actual.shape != expected.shape or not expected.isfinite().any():
        return False
    half = torch.float16 in (actual.dtype, file.dtype)
    actual, expected = actual.double(), expected.double()
    if not half and any(node.op_type == "Softmax" and name in node.output for node in file.nodes):
        # Saturated probabilities would agree whatever the logits were.
        actual, expected = actual.clamp_min(1e-30).log(), expected.clamp_min(1e-30).log()
    finite = expected[expected.isfinite()]
    share = 2e-2 if half else 2e-4
    slack = share * float(finite.max() - finite.min() + finite.abs().max() / 100) + 1e-6
    return torch.allclose(actual, expected, rtol=0, atol=slack, equal_nan=True)
