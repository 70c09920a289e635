"""The model in a folder that `feint train` wrote."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from feint.core.errors import InputError, brief
from feint.core.model import Model
from feint.core.outputs import AmbiguousOutputError, OutputKey
from feint.core.threat import Bounds
from feint.io.card import Card, Published, card_of
from feint.io.extras import fetching
from feint.io.models.blueprint import Building, Drawing
from feint.io.models.definitions import Indescribable
from feint.io.models.hubs import HUBS
from feint.io.models.script import run_source
from feint.io.models.weights import Weights, load_weights
from feint.io.paths import at_home
from feint.io.wrappers import unwrapped

FORMAT = 1
MANIFEST, WEIGHTS, ARCHITECTURE, CODE = "training.json", "model.safetensors", "architecture.json", "trained_layers.py"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format"])
        manifest["settings"].items(), manifest["fingerprints"]["model"], manifest["fingerprints"]["data"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged, or is not feint's ({brief(error)}).") from None
    if version > FORMAT:
        raise InputError(f"{folder} has format {version}, and this version of feint reads up to {FORMAT}. Upgrade.")
    return manifest


def describe(
    model: Model, x: Tensor, name: str | None, class_names: Sequence[str] | None
) -> tuple[dict[str, str], list[str]]:
    """The files from which `model`, which is unbound, is made again; and notes. The user's module takes `x`.

    `name` is how the user named the model, if that still gives this architecture.
    """
    drawing = Drawing(unwrapped(model.net).state_dict(keep_vars=True))
    moments = [m if m is None else torch.as_tensor(m).double().reshape(-1).tolist() for m in (model.mean, model.std)]
    facts: dict[str, Any] = dict(zip(("mean", "std"), moments, strict=True))
    facts |= {"bounds": model.bounds, "framing": drawing.describe(card_of(model).framing)}
    facts["reject"] = model.reject if model.reject is None else int(model.reject)
    facts |= {} if model.output_key is None else {"output_key": str(model.output_key)}
    facts |= {"class_names": class_names and list(class_names), "name": None, "layers": None}
    code, notes = "", []
    if name is not None and name.partition(":")[0] in HUBS and not Path(name.partition(":")[2]).exists():
        facts["name"] = name
    else:
        try:
            facts["layers"], code = _draw(model, x)
        except Indescribable as obstacle:
            facts["name"] = name and _absolute(name)
            need = f"needs {facts['name']}" if name else f"is no MODEL: load {WEIGHTS} into your own module"
            notes = [f"The model holds {obstacle}, which cannot be stored, so the folder {need}."]
    return {ARCHITECTURE: json.dumps(facts, allow_nan=False) + "\n", **({CODE: code} if code else {})}, notes


def load_trained(folder: Path, weights: Weights, load: Callable[[str, Weights, Bounds | None], Model]) -> Model:
    """`load` gives a model by name."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} was not written by feint train. For a Hugging Face folder, give hf:{folder}.")
    read_manifest(folder)
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"The run in {folder} has kept no epoch yet. Repeat its command to resume it.")
    with fetching(f"the model in {folder}", f"Give its architecture as file.py:name, with {WEIGHTS} as --weights."):
        facts = json.loads((folder / ARCHITECTURE).read_bytes())
        if facts["layers"] is not None:
            own = vars(run_source((folder / CODE).read_bytes(), folder / CODE)) if (folder / CODE).exists() else {}
            net = Building(load_file(folder / WEIGHTS), own).make(facts["layers"])
        elif facts["name"] is not None:
            net = load(facts["name"], folder / WEIGHTS, None).net
        else:
            raise ValueError("its architecture could not be stored")
        if weights is not None:
            load_weights(unwrapped(net), weights)
        card = Card(Building({}, {}).make(facts["framing"]), facts["class_names"])
        bounds, mean, std, reject = facts["bounds"], facts["mean"], facts["std"], facts.get("reject")
        model = Published(
            net.eval(), bounds=bounds, mean=mean, std=std, reject=reject, output_key=facts.get("output_key"), card=card
        )
        model.is_preprocessing_known = weights is None
        return model


def _draw(model: Model, x: Tensor) -> tuple[Any, str]:
    """The layers and the code, once a model made from them has given the same answers."""
    state = unwrapped(model.net).state_dict(keep_vars=True)
    drawing = Drawing(state)
    layers, code = json.loads(json.dumps(drawing.describe(model.net))), str(drawing.definitions)
    try:
        own = vars(run_source(code.encode(), Path("trial.py")))
        again = Building({name: tensor.detach() for name, tensor in state.items()}, own).make(layers)
        answers = []
        for net in map(unwrapped, (model.net, again.to(x.device))):
            # With several outputs and no key, the first is compared.
            bound = Model(net, output_key=model.output_key or _find_first_key(net, x)).bind(x)
            with bound.borrowed(), torch.no_grad():
                answers.append(bound(x))
        if not answers[0].allclose(answers[1], 1e-4, 1e-5, equal_nan=True):
            raise ValueError("it gives other answers")
    except Exception as error:  # the user's code may miss what was left out in any way
        raise Indescribable(f"code that does not run by itself ({brief(error)})") from error
    return layers, code


def _find_first_key(net: Any, x: Tensor) -> OutputKey | None:
    try:
        return Model(net).bind(x).output_key
    except AmbiguousOutputError as error:
        return next(iter(error.outputs))


def _absolute(name: str) -> str:
    hub, _, rest = name.partition(":")
    return f"{hub}:{Path(rest).absolute()}" if hub in HUBS else os.fspath(at_home(name).absolute())
