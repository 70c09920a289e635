"""The rule for Resize. It is separable, so onnxruntime itself supplies the weights of each axis."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.io.extras import require
from feint.io.onnx.session import open_node_session


def resize(
    x: Tensor, roi: Sequence[float] = (), scales: Sequence[float] = (), sizes: Sequence[int] = (), **attributes: Any
) -> Tensor:
    if "axes" in attributes or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotImplementedError("no rule for Resize with axes or keep_aspect_ratio_policy")
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotImplementedError("no rule for Resize with tf_crop_and_resize")
    for axis in range(2, x.ndim):
        target = (sizes or scales)[axis]
        weights = _compute_weights(x.shape[axis], target, bool(sizes), tuple(attributes.items()))
        if attributes.get("mode", "nearest") == "nearest":
            x = x.index_select(axis, torch.tensor(weights.argmax(0), device=x.device))
        else:
            x = (x.movedim(axis, -1) @ torch.tensor(weights).to(x)).movedim(-1, axis)
    return x


@lru_cache(maxsize=64)
def _compute_weights(length: int, target: float, is_size: bool, attributes: tuple[tuple[str, Any], ...]) -> np.ndarray:
    """The weights of one axis, shaped (length, new length). `target` is that new length, or else a scale."""
    inputs = {
        "x": np.eye(length, dtype=np.float32).reshape(1, length, 1, length),
        "target": np.array([1, length, 1, target], np.int64) if is_size else np.array([1, 1, 1, target], np.float32),
    }
    names = ["x", "", "", "target"] if is_size else ["x", "", "target"]
    node = require("onnx", "onnx").helper.make_node("Resize", names, ["y"], **dict(attributes))
    return open_node_session(node, inputs).run(None, inputs)[0][0, :, 0]
