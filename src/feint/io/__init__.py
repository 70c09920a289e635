"""Models and data as people have them, turned into a `Model` and a `Data`."""

from feint.io.fingerprint import fingerprint_data, fingerprint_model
from feint.io.leaderboard import save_leaderboard_examples
from feint.io.models import load_model
from feint.io.models.robustbench import qualify_model_name
from feint.io.onnx import onnx_reference
from feint.io.plausibility import check_plausibility
from feint.io.prepare import describe_setup, prepare
from feint.io.wrappers import resized

__all__ = [
    "check_plausibility",
    "describe_setup",
    "fingerprint_data",
    "fingerprint_model",
    "load_model",
    "onnx_reference",
    "prepare",
    "qualify_model_name",
    "resized",
    "save_leaderboard_examples",
]
