"""Models by name, by file or as objects."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.outputs import OutputKey
from feint.core.process_lock import lock_process_state
from feint.core.seeding import seeded
from feint.core.threat import Bounds
from feint.io.card import Size
from feint.io.models.hubs import HUBS
from feint.io.models.script import load_script
from feint.io.models.weights import Weights, attach_key, load_weights
from feint.io.onnx import load_onnx
from feint.io.paths import at_home
from feint.io.wrappers import unwrapped, with_framing

Moments = Sequence[float] | float | Tensor | None

PICKLES = (".pkl", ".pickle", ".joblib")

_FORMS = (
    "file.py:name, net.onnx, model.skops, timm:NAME, torchvision:NAME, hf:NAME, "
    "robustbench:NAME or a folder from feint train"
)


@lock_process_state()
def load_model(
    spec: Any,
    *,
    weights: Weights = None,
    weights_key: str | None = None,
    output_key: OutputKey | None = None,
    bounds: Bounds | None = None,
    mean: Moments = None,
    std: Moments = None,
    resize: int | Size | None = None,
    crop: int | Size | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Model:
    """A model that is not yet bound to any data. Options that are given replace the model's own.

    `weights_key` selects one of several state dicts in `weights`. `output_key` is as in `feint.Model`, and `resize`
    and `crop` as in `resized`.

    With no `device`, a module that is loaded by name goes to CUDA where there is one. `seed` fixes the
    weights that it draws at random.
    """
    weights = attach_key(weights, weights_key)
    named = isinstance(spec, str | os.PathLike)
    if named:
        with seeded(seed=seed):
            model = _load(os.fspath(spec), weights, bounds)
    elif isinstance(spec, Mapping) and not callable(spec):
        raise InputError("A state dict is only weights. Give the module, after net.load_state_dict(...).")
    else:
        model = copy.copy(spec) if isinstance(spec, Model) else Model(spec)
        if weights is not None:
            model.net = copy.deepcopy(model.net)
            load_weights(unwrapped(model.net), weights)
    model.bounds = model.bounds if bounds is None else bounds
    model.mean = model.mean if mean is None else mean
    model.std = model.std if std is None else std
    model.output_key = model.output_key if output_key is None else output_key
    model.__post_init__()
    if resize is not None or crop is not None:
        model = with_framing(model, resize, crop)
    if named and device is None and isinstance(model.net, nn.Module) and torch.cuda.is_available():
        model.net.cuda()
    return model


def _load(spec: str, weights: Weights, bounds: Bounds | None) -> Model:
    hub, _, name = spec.partition(":")
    if hub in HUBS:
        model = HUBS[hub](name, weights)
        # A hub states mean and std for pixels in [0, 1].
        low, high = (model if bounds is None else Model(model.net, bounds=bounds)).bounds
        mean, std = (torch.as_tensor(m, dtype=torch.float64) * (high - low) for m in (model.mean, model.std))
        model.mean, model.std = (low + mean).tolist(), std.tolist()
        return model
    file, _, name = spec.rpartition(":")
    if file.endswith(".py"):
        return load_script(at_home(file), name, weights)
    if spec and at_home(spec).is_dir():
        from feint.io.models.trained import load_trained  # with safetensors, which a module in memory has no use for

        return load_trained(at_home(spec), weights, _load)
    suffix = Path(spec).suffix.lower()
    if suffix == ".onnx":
        if weights is not None:
            raise InputError(f"{spec} holds its own weights. Leave out --weights.")
        return load_onnx(at_home(spec))
    if suffix == ".skops":
        if weights is not None:
            raise InputError(f"{spec} holds a whole estimator. Leave out --weights.")
        from feint.io.tables.stored import load_skops

        return Model(load_skops(at_home(spec)))
    if suffix in PICKLES:
        raise InputError(
            f"{spec} is a pickle that would run code.\nSave an estimator with skops.io.dump. Give a network as "
            "file.py:name with its state dict as --weights, or export it to ONNX."
        )
    if suffix == ".py":
        raise InputError(f"Say which module or function in {spec} is the model, as in {spec}:name.")
    if suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        raise InputError(
            f"{spec} holds weights alone, or a pickle that would run code.\nGive the architecture as "
            "file.py:name with its state dict as --weights, or export the model to ONNX."
        )
    raise InputError(f"Cannot tell what model {spec!r} is. Give {_FORMS}.")
