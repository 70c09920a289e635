"""ONNX files as PyTorch modules, checked against onnxruntime."""

import os
from pathlib import Path

from feint.core.errors import brief
from feint.core.model import Model
from feint.io.card import Card, Framing, Published
from feint.io.layout import channels_to_end, looks_channels_last, precede
from feint.io.onnx.file import OnnxFile, read_file
from feint.io.onnx.module import Graph
from feint.io.onnx.runtime import Runtime
from feint.io.paths import at_home


def load_onnx(path: Path) -> Model:
    """The file as a module. Where that cannot be done faithfully, onnxruntime's scores, with a note."""
    file = read_file(path)
    runtime = Runtime(file)
    try:
        return _model(file, Graph(runtime))
    except Exception as error:  # whatever went wrong, the file still runs in onnxruntime
        return _model(
            file,
            runtime,
            f"{path.name} could not be converted to PyTorch ({brief(error)}), so it runs in onnxruntime and "
            "gives no gradients. Attacks on scores alone are weaker, so the figure may be too high.",
        )


def onnx_reference(path: str | os.PathLike[str]) -> Model:
    """The file run by onnxruntime, taking the same inputs as its conversion."""
    file = read_file(at_home(path))
    return _model(file, Runtime(file))


def _model(file: OnnxFile, net: Graph | Runtime, *notes: str) -> Model:
    last = looks_channels_last(tuple(side or 0 for side in file.shape))
    sides = file.shape[:-1] if last else file.shape[1:]
    framing = Framing((sides[0], sides[1])) if len(sides) == 2 and sides[0] and sides[1] else None
    return Published(precede(channels_to_end, net) if last else net, card=Card(framing, notes=notes))
