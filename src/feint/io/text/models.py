"""Text classifiers by name, by file or as objects."""

import copy
import os
from typing import Any

import torch
from torch import nn

from feint.core.errors import InputError
from feint.core.hardware import destination, device_named
from feint.core.model import Model
from feint.core.outputs import OutputKey
from feint.core.seeding import seeded
from feint.io.models import PICKLES, hf, load_model
from feint.io.models.script import load_script
from feint.io.models.weights import Weights, load_weights
from feint.io.paths import at_home
from feint.io.tables.estimators import estimator_in
from feint.io.text.classifier import Classifier, Function
from feint.io.text.transformer import Transformer

_FORMS = (
    "hf:NAME, file.py:name, model.skops, (model, tokenizer), a text-classification pipeline, "
    "or a function of a list of strings"
)
_PIPELINES = ("text-classification", "sentiment-analysis")


def reads_text(model: Any) -> bool:
    """Whether it is plain, with nothing loaded, that this model classifies text."""
    if isinstance(model, tuple | list):
        return any(map(_is_tokenizer, model))
    if isinstance(model, str):
        return hf.architecture(model).endswith("ForSequenceClassification")
    return _is_tokenizer(getattr(model, "tokenizer", None)) and getattr(model, "task", None) in _PIPELINES


def load_classifier(
    model: Any, weights: Weights, device: str | torch.device | None, output_key: OutputKey | None = None
) -> Classifier:
    """With no `device`, a model that is loaded by name goes to CUDA where there is one."""
    named = isinstance(model, str | os.PathLike)
    if named:
        with seeded():
            model, weights = _load(os.fspath(model), weights), None
    if isinstance(model, Model):
        model, output_key = model.net, model.output_key if output_key is None else output_key
    if reads_text(model):
        pair = model if isinstance(model, tuple | list) else (model.model, model.tokenizer)
        net, tokenizer, *rest = *sorted(pair, key=_is_tokenizer), None
        if not isinstance(net, nn.Module) or len(rest) != 1:
            raise InputError(f"A text model is {_FORMS}.")
        home = next(net.parameters()).device
        place = destination(device, home, named=named)
        if not named and (weights is not None or place != home):
            net = copy.deepcopy(net)
        net = net if weights is None else load_weights(net, weights)
        return Transformer(net if place == home else net.to(place), tokenizer, place)
    if hasattr(model, "get_input_embeddings") and hasattr(model, "config"):
        raise InputError("A model from transformers needs its tokenizer. Give (model, tokenizer).")
    if weights is not None or (device is not None and device_named(device).type != "cpu"):
        raise InputError("A function of strings has its own weights and device. Leave those options out.")
    for method in ("predict_proba", "decision_function", "predict"):
        if not callable(model) and hasattr(model, method):
            reading = "logit" if method == "decision_function" else None
            return Function(getattr(model, method), getattr(model, "classes_", None), reading)
    if not callable(model) or isinstance(model, type):
        raise InputError(f"A text model is {_FORMS}, not {model!r:.60}.")
    return Function(model, output_key=output_key)


def _load(spec: str, weights: Weights) -> Any:
    if (name := hf.name_of(spec)) is not None:
        net = hf.load_net(name, "AutoModelForSequenceClassification", "classify text", weights)
        if getattr(net, "main_input_name", "input_ids") != "input_ids":
            raise InputError(f"{spec} does not read text. Choose a model that was trained to classify it.")
        tokenizer = hf.load_processor(name, "AutoTokenizer")
        # For a folder with no tokenizer, transformers makes one to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"{spec} has no tokenizer. Save it there with tokenizer.save_pretrained.")
        return net, tokenizer
    file, _, name = spec.rpartition(":")
    if file.endswith(".py"):
        return load_script(at_home(file), name, weights)
    if spec.lower().endswith((".skops", *PICKLES)):
        estimator = estimator_in(load_model(spec, weights=weights))
        return spec if estimator is None else estimator
    if (at_home(spec) / "config.json").is_file():
        raise InputError(f"For a folder saved by transformers, write hf:{spec}.")
    raise InputError(f"A text model is {_FORMS}, not {spec!r}.")


def _is_tokenizer(part: Any) -> bool:
    return hasattr(part, "convert_ids_to_tokens")
