"""Hugging Face models of any kind, by hub name or folder, with no code from their repositories."""

import json
import os
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.io.extras import fetching, require
from feint.io.models.weights import Weights, load_weights
from feint.io.paths import at_home

_EXPORT = "Where you trust it, load it in a file.py and give file.py:name"


def name_of(spec: object) -> str | None:
    """The NAME of `hf:NAME`, or None for any other model."""
    return spec.removeprefix("hf:") if isinstance(spec, str) and spec.startswith("hf:") else None


def architecture(spec: object) -> str:
    """The class that `hf:NAME` was saved from, such as DetrForObjectDetection. Empty for any other model.

    It does not import transformers, and asks the hub only for a file that is not in its cache yet.
    """
    name = name_of(spec)
    return "" if name is None else next(iter(_config(name).get("architectures") or ()), "")


def load_net(name: str, auto: str, purpose: str, weights: Weights = None) -> Any:
    """A model through the class of transformers called `auto`, with every weight trained.

    `purpose` completes "trained to" in a refusal. Checkpoints are read as tensors alone.
    """
    transformers = require("transformers", "hf")
    with fetching(f"hf:{name}", f"Check the name and the connection, and that it was trained to {purpose}."):
        settings, _ = transformers.PretrainedConfig.get_config_dict(_place(name))
        if {"AutoConfig", auto} & set(settings.get("auto_map", ())):
            other = ", or export it to ONNX" if auto == "AutoModelForImageClassification" else ""
            raise InputError(f"hf:{name} needs code from its repository, which feint never runs.\n{_EXPORT}{other}.")
        # Its report of missing and spare weights alarms, and those that matter are refused below.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            net, loading = getattr(transformers, auto).from_pretrained(
                _place(name), trust_remote_code=False, weights_only=True, output_loading_info=True
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
    # These have no part in the answers, nor has a bare encoder's pooler, and published files often lack them.
    idle = ("num_batches_tracked", "masked_spec_embed")
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith(idle) and not key.startswith("pooler."))
    if weights is not None:
        load_weights(net, weights)
    elif missing:
        raise InputError(f"hf:{name} has no weights for {missing[0]}. Choose one trained to {purpose}.")
    return net


def load_processor(name: str, auto: str) -> Any:
    """A model's tokenizer or processor, through the class of transformers called `auto`."""
    transformers = require("transformers", "hf")
    with fetching(f"hf:{name}", "Check that its tokenizer or processor was saved with it."):
        return getattr(transformers, auto).from_pretrained(_place(name), trust_remote_code=False)


def _config(name: str) -> dict[str, Any]:
    with fetching(f"hf:{name}"):
        if at_home(name).is_dir():
            file = at_home(name) / "config.json"
        else:
            hub = require("huggingface_hub", "hf")
            cached = hub.try_to_load_from_cache(name, "config.json")
            file = Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, "config.json"))
        return dict(json.loads(file.read_bytes()))


def _place(name: str) -> str:
    return os.fspath(at_home(name)) if name.startswith("~") else name
