"""The folder of a training run, and its checkpoint."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core import atomic
from feint.core.claim import claimed
from feint.core.errors import InputError, brief
from feint.core.saved import Saved
from feint.io.models.trained import CODE, FORMAT, MANIFEST, WEIGHTS, read_manifest
from feint.training.history import Epoch, History
from feint.training.loop import Loop
from feint.training.method import under

CHECKPOINT, HISTORY, SUMMARY = "checkpoint.safetensors", "history.json", "summary.json"

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Folder:
    path: Path

    def claimed(self) -> AbstractContextManager[None]:
        """Hold the folder against other runs."""
        return claimed(self.path, MANIFEST, read_manifest)

    def begin(self, manifest: dict[str, Any], files: Mapping[str, str]) -> bool:
        """Write the manifest and `files`, or check that the run here is this one. Returns whether it has begun."""
        manifest = _convert_tuples({"format": FORMAT, **manifest})
        if (self.path / CHECKPOINT).exists():
            self._refuse_another(read_manifest(self.path), manifest)
            return True
        if (self.path / WEIGHTS).exists():
            raise InputError(f"{self.path} holds a model, and no checkpoint to resume from. Choose another folder.")
        # A run that failed before its first checkpoint has nothing to lose, and gives way to its correction.
        self.write(MANIFEST, manifest)
        (self.path / CODE).unlink(missing_ok=True)
        for name, text in files.items():
            atomic.write_text(self.path / name, text)
        return False

    def save(self, loop: Loop, history: History, best: Weights | None) -> None:
        """The checkpoint comes first and holds all the rest, so a stop at any point loses at most one epoch."""
        parts = {
            "model": loop.net.state_dict(),
            "optimizer": loop.descent.moments(),
            "method": loop.method.state(),
            "best": best or {},
        }
        tensors = {f"{part}.{name}": tensor for part, held in parts.items() for name, tensor in held.items()}
        settings = {"epochs": list(map(asdict, history.epochs))}
        Saved("Checkpoint", settings, tensors).write(self.path / CHECKPOINT)
        self.publish(history, best if history.best is history.epochs[-1] else None)

    def publish(self, history: History, best: Weights | None) -> None:
        if best is not None:
            Saved("Classifier", {}, best).write(self.path / WEIGHTS)
        self.write(HISTORY, history.to_dict())

    def restore(self, loop: Loop, history: History) -> Weights | None:
        """Put `loop` and `history` where the checkpoint left them, and return the best weights."""
        saved = Saved.read(self.path / CHECKPOINT)
        try:
            history.epochs[:] = [Epoch(**epoch) for epoch in saved.settings["epochs"]]
            loop.net.load_state_dict(under("model.", saved.tensors))
            loop.descent.restore(len(history.epochs), under("optimizer.", saved.tensors))
            with torch.no_grad():
                loop.method.restore(under("method.", saved.tensors))
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{self.path / CHECKPOINT} cannot be restored ({brief(error)}).") from error
        return under("best.", saved.tensors) or None

    def write(self, name: str, content: Any) -> None:
        atomic.write_text(self.path / name, json.dumps(content, indent=1, allow_nan=False) + "\n")

    def _refuse_another(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        for name, value in new["settings"].items():
            if (before := old["settings"].get(name)) != value:
                raise InputError(
                    f"{self.path} holds a run with {name} {before}, not {value}.\n"
                    "Choose another folder. To train its model further, give this one as the model."
                )
        if old["fingerprints"]["data"] != new["fingerprints"]["data"]:
            raise InputError(f"{self.path} holds a run on other data. Choose another folder.")
        if old["fingerprints"]["model"] != new["fingerprints"]["model"]:
            raise InputError(
                f"{self.path} holds a run that began from another model. Choose another folder.\n"
                "To resume it, begin from the same weights: call torch.manual_seed before you make a fresh model."
            )


def _convert_tuples(value: Any) -> Any:
    """`value` as it reads back from JSON. A round trip would turn each `Fingerprint` into a plain string."""
    if isinstance(value, dict):
        return {key: _convert_tuples(item) for key, item in value.items()}
    return list(map(_convert_tuples, value)) if isinstance(value, list | tuple) else value
