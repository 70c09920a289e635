import re
from pathlib import Path

from torch import nn

from manual import ROOT, write_onnx


def prepare():
    page = (ROOT / "docs/verify.md").read_text(encoding="utf-8")
    Path("property.vnnlib").write_text(re.search(r"```lisp\n(.*?)```", page, re.DOTALL)[1])
    write_onnx("net.onnx", nn.Linear(2, 8), nn.Linear(8, 2), (2,))
