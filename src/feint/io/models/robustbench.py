"""Models of the RobustBench model zoo: `robustbench:[DATASET/][THREAT_MODEL/]NAME`."""

import re
import sys
import warnings
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from feint.core.errors import InputError
from feint.io.card import CropFraming, Framing
from feint.io.extras import fetching
from feint.io.models.checkpoint import load_checkpoint
from feint.io.models.weights import KeyedWeights, Weights, load_weights
from feint.io.paths import at_home

# The release on PyPI pins a timm that current PyTorch cannot import, so it cannot be an extra.
INSTALL_COMMAND = "pip install timm torchvision pandas requests gdown geotorch torchdiffeq"
INSTALL_COMMAND += " && pip install --no-deps robustbench"
FRAMINGS = {
    "Res256Crop224": Framing((224, 224), 256, "bilinear"),
    "BicubicRes256Crop224": Framing((224, 224), 256, "bicubic"),
    "Res224": Framing((224, 224), (224, 224), "bilinear"),
    "Crop288": CropFraming((288, 288)),
}

# The package imports these for its own benchmark and data loaders, and its requirements do not provide them.
_UNUSED_IMPORTS = {"autoattack": ["autoattack", "autoattack.state"], "pkg_resources": ["pkg_resources"]}


@dataclass(frozen=True)
class _Entry:
    dataset: str
    threat_model: str
    name: str
    config: dict[str, Any]

    def __str__(self) -> str:
        return f"robustbench:{self.dataset}/{self.threat_model}/{self.name}"


class _SafeTorch:
    """`torch` for `robustbench.utils`, with a `load` that reads every checkpoint format and runs no code."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def load(file: str | Path, *args: Any, **kwargs: Any) -> Any:
        return load_checkpoint(Path(file))


def load_zoo_model(spec: str, weights: Weights) -> tuple[torch.nn.Module, Framing | None]:
    """The network, which takes pixels in [0, 1], and its framing.

    `weights` is the package's `model_dir`, or one checkpoint for the architecture of `spec`.
    """
    entry, *others = _find_entries(spec)
    if others:
        raise InputError(
            f"robustbench:{spec} is on several leaderboards. Give {' or '.join(map(str, [entry, *others]))}."
        )
    framing = _get_framing(entry)
    if weights is not None and not at_home(weights).is_dir():
        with fetching(str(entry)):
            net = load_weights(entry.config["model"](), weights)
    elif isinstance(weights, KeyedWeights):
        raise InputError(f"weights_key={weights.key!r} needs a checkpoint file, and {weights} is a directory.")
    else:
        net = _load_pretrained(entry, _find_model_directory(entry) if weights is None else at_home(weights))
    return net.eval(), framing


def qualify_model_name(model: Any, data: Any, norm: str | None) -> Any:
    """`model`, with the data set and threat model added to a `robustbench:` name if `data` and `norm` imply them."""
    if not (isinstance(model, str) and model.startswith("robustbench:")):
        return model
    entries = _find_entries(model.partition(":")[2])
    dataset = re.match(r"(?:robustbench|torchvision):([^:]+)", data) if isinstance(data, str) else None
    entries = [entry for entry in entries if dataset and _normalize(dataset[1]) == entry.dataset] or entries
    if len({entry.dataset for entry in entries}) == 1:
        entries = [entry for entry in entries if entry.threat_model == norm] or entries
    return str(entries[0]) if len(entries) == 1 else model


def find_package_directory() -> Path:
    spec = find_spec("robustbench")
    if spec is None or spec.origin is None:
        raise InputError(f"This needs the library robustbench. Run: {INSTALL_COMMAND}")
    return Path(spec.origin).parent


def _import_package(submodule: str) -> ModuleType:
    from unittest import mock

    with fetching("robustbench", f"Run: {INSTALL_COMMAND}"), warnings.catch_warnings(action="ignore"):
        absent = [name for name in _UNUSED_IMPORTS if name not in sys.modules and find_spec(name) is None]
        stubs = {module: mock.Mock() for name in absent for module in _UNUSED_IMPORTS[name]}
        sys.modules.update(stubs)
        try:
            return import_module(f"robustbench.{submodule}")
        finally:
            for name in stubs:
                del sys.modules[name]


def _find_entries(spec: str) -> list[_Entry]:
    parts = re.split("[/:]", spec)
    zoo = [
        _Entry(dataset.value, threat_model.value, name, config)
        for dataset, by_threat_model in _import_package("model_zoo").model_dicts.items()
        for threat_model, configs in by_threat_model.items()
        for name, config in configs.items()
    ]
    named = [entry for entry in zoo if entry.name in parts]
    if not named:
        from difflib import get_close_matches

        similar = get_close_matches(parts[-1], {entry.name for entry in zoo}) or ["Carmon2019Unlabeled"]
        raise InputError(f"RobustBench has no model {spec!r}. Give a name such as {' or '.join(similar)}.")
    given = set(map(_normalize, parts))
    entries = [e for e in named if given <= set(map(_normalize, (e.dataset, e.threat_model, e.name)))]
    if not entries:
        raise InputError(f"RobustBench has no model {spec!r}. Give {' or '.join(map(str, named))}.")
    return entries


def _get_framing(entry: _Entry) -> Framing | None:
    if entry.dataset != "imagenet":
        return None
    # The package's timm models are evaluated with timm's configuration, whatever the zoo lists for them.
    timm, timm_name = import_module("timm"), f"{entry.name}_{entry.dataset}_{entry.threat_model}"
    if timm.is_model(timm_name := timm_name.lower().replace("-", "_")):
        config = timm.get_pretrained_cfg(timm_name)
        side = config.input_size[1]
        return Framing((side, side), int(side / config.crop_pct), config.interpolation)
    if (preprocessing := entry.config.get("preprocessing")) not in FRAMINGS:
        raise InputError(f"{entry} has the unknown preprocessing {preprocessing!r}. Load it in a file.py instead.")
    return FRAMINGS[preprocessing]


def _find_model_directory(entry: _Entry) -> Path:
    """The package's default, `./models`, if the model is there. Downloads go to the torch hub's cache."""
    if any(Path("models", entry.dataset, entry.threat_model).glob(f"{entry.name}.pt*")):
        return Path("models")
    return Path(torch.hub.get_dir(), "robustbench")


def _load_pretrained(entry: _Entry, model_directory: Path) -> torch.nn.Module:
    from unittest import mock

    utils = _import_package("utils")
    remedy = f"Its checkpoint belongs at {model_directory / entry.dataset / entry.threat_model / entry.name}.pt."
    with fetching(str(entry), remedy), mock.patch.object(utils, "torch", _SafeTorch(), create=True):
        return utils.load_model(
            entry.name, model_dir=model_directory, dataset=entry.dataset, threat_model=entry.threat_model
        )


def _normalize(name: str) -> str:
    return re.sub("[-_]", "", name).lower()
