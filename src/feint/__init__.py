"""Find out how robust a model really is.

Names load on first use, so that the command line starts without importing PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from feint import attacks as attacks
    from feint import defenses as defenses
    from feint import io as io
    from feint import studies as studies
    from feint import tournament as tournament
    from feint import training as training
    from feint.api import attack as attack
    from feint.api import certify as certify
    from feint.api import evaluate as evaluate
    from feint.core.errors import InputError as InputError
    from feint.core.imaging import Camera as Camera
    from feint.core.model import Model as Model
    from feint.core.norms import L0 as L0
    from feint.core.norms import L1 as L1
    from feint.core.norms import L2 as L2
    from feint.core.norms import Linf as Linf
    from feint.core.norms import Pixels as Pixels
    from feint.core.result import Result as Result
    from feint.core.threats import BlindSpot as BlindSpot
    from feint.core.threats import Flow as Flow
    from feint.core.threats import Patch as Patch
    from feint.core.threats import Physical as Physical
    from feint.core.threats import Rotation as Rotation
    from feint.core.threats.features import Features as Features
    from feint.core.threats.loudness import Loudness as Loudness
    from feint.core.threats.wording import Edits as Edits
    from feint.core.threats.wording import Words as Words
    from feint.core.union import Union as Union
    from feint.defenses.binding import defend as defend
    from feint.defenses.pruning import prune as prune
    from feint.evaluation.reprogramming import reprogram as reprogram
    from feint.evaluation.runs.audit import check as check
    from feint.evaluation.runs.comparison import compare as compare
    from feint.evaluation.runs.folder import load as load
    from feint.proofs.smoothing import Smoothed as Smoothed
    from feint.proofs.verifier import verify as verify
    from feint.studies.running import study as study
    from feint.trainer import train as train
    from feint.twin.bpda import BPDA as BPDA

# No module directly under `feint` may take one of these names: importing it would replace the export.
_HOMES = {
    "BPDA": "twin.bpda",
    "BlindSpot": "core.threats",
    "Camera": "core.imaging",
    "Edits": "core.threats.wording",
    "Features": "core.threats.features",
    "Flow": "core.threats",
    "InputError": "core.errors",
    "L0": "core.norms",
    "L1": "core.norms",
    "L2": "core.norms",
    "Linf": "core.norms",
    "Loudness": "core.threats.loudness",
    "Model": "core.model",
    "Patch": "core.threats",
    "Physical": "core.threats",
    "Pixels": "core.norms",
    "Result": "core.result",
    "Rotation": "core.threats",
    "Smoothed": "proofs.smoothing",
    "Union": "core.union",
    "Words": "core.threats.wording",
    "attack": "api",
    "certify": "api",
    "check": "evaluation.runs.audit",
    "compare": "evaluation.runs.comparison",
    "defend": "defenses.binding",
    "evaluate": "api",
    "load": "evaluation.runs.folder",
    "prune": "defenses.pruning",
    "reprogram": "evaluation.reprogramming",
    "study": "studies.running",
    "train": "trainer",
    "verify": "proofs.verifier",
}

_PACKAGES = ("attacks", "defenses", "studies", "tournament", "training")

__all__ = [*_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    # `io` is not in `__all__`, where a star import would shadow the standard library's.
    if name in _PACKAGES or name == "io":
        return import_module(f"feint.{name}")
    if name in _HOMES:
        return getattr(import_module(f"feint.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'feint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
