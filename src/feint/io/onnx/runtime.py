"""An ONNX file run by onnxruntime."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.io.extras import fetching, require
from feint.io.onnx.file import OnnxFile, Outputs, align_rows, as_declared, in_groups, pack_outputs
from feint.io.onnx.session import open_session, to_tensor


class Runtime:
    """A function from a batch of any size to the outputs, with no gradients."""

    __slots__ = ("__dict__", "file")  # out of a fingerprint's sight

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        require("onnxruntime", "onnx")
        with fetching(str(file.path), "Export the model again."):
            self._session = open_session(file.path)
        self._input, self._output = file.input, file.score_output
        self._batch, self._shape, self._dtype = file.batch, file.shape, file.dtype
        # A session cannot be looked into, so this is what a fingerprint sees of the weights.
        digest = hashlib.sha256()
        for part in (*file.nodes, *file.proto.graph.initializer):
            digest.update(part.SerializeToString())
        self.digest = digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """A session does not pickle, and the other process may not have the file."""
        return vars(self) | {"_session": self.file}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file = state["_session"]
        vars(self).update(state, _session=open_session(self.file.proto.SerializeToString()))

    def __call__(self, x: Tensor | np.ndarray) -> Tensor | Outputs:
        return pack_outputs(self.run_batch(torch.as_tensor(x)))

    def run_batch(self, x: Tensor) -> Outputs:
        """The outputs for a batch of any size, on the CPU."""

        def run_groups(groups: Tensor) -> Outputs:
            parts = [align_rows(self.run(group), len(group)) for group in groups]
            return {name: torch.cat([part[name] for part in parts]) for name in self.file.outputs}

        x = as_declared(x.detach().to("cpu", self._dtype), self._shape)
        return in_groups(run_groups, x, self._batch or len(x))

    def run(self, x: Tensor) -> Outputs:
        """One pass, for an input of the shape that the file declares. The outputs keep their own shapes."""
        outputs = self._session.run(list(self.file.outputs), {self._input: x.contiguous().numpy()})
        return dict(zip(self.file.outputs, map(to_tensor, outputs), strict=True))
