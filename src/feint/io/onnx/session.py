"""onnxruntime sessions, for whole models and for single nodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.io.extras import require

_DEFAULT_OPSET, _IR_VERSION = 19, 9


def open_session(model: Path | bytes) -> Any:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Its idle threads would compete with PyTorch's for the same cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def open_node_session(node: Any, inputs: Mapping[str, np.ndarray], source: Any = None) -> Any:
    """A session for one `node` and arrays like `inputs`, under the opsets of the model `source`."""
    helper = require("onnx", "onnx").helper
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [helper.make_opsetid("", _DEFAULT_OPSET)] if source is None else source.opset_import
    graph = helper.make_graph([node], "node", declared, outputs)
    return open_session(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def to_tensor(output: Any) -> Tensor:
    """A session's output. scikit-learn's exporter gives probabilities as a sequence of maps."""
    if isinstance(output, list):
        output = np.array([list(row.values()) for row in output], np.float32)
    return torch.from_numpy(output)
