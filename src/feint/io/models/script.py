"""A model defined in a Python file: `file.py:name`."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.seeding import reseed
from feint.io.card import Card, Published
from feint.io.extras import fetching
from feint.io.models.imports import ImportScope, find_scope
from feint.io.models.weights import Weights, load_weights
from feint.io.wrappers import unwrapped

_UNTRAINED = "Some of the model's weights are random, as if untrained. Give trained ones with --weights."
_NO_ARGUMENTS = "It must run with no arguments. If it needs some, name a function that passes them."


def load_script(path: Path, name: str, weights: Weights) -> Model:
    """`name` is a model, or a function or class that makes one when called with no arguments."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the model.")
    with fetching(str(path), "It must be possible to import it."):
        script = import_script(path)
    if not hasattr(script, name):
        own = [key for key, v in vars(script).items() if _is_candidate(v, script) and key[0] != "_"]
        raise InputError(f"{path} defines no {name!r}. It has: {', '.join(own) or 'no model'}.")
    found = getattr(script, name)
    makes = _is_factory(found)
    with fetching(f"{path}:{name}", _NO_ARGUMENTS), find_scope(script).activate():
        made = found() if makes else found
        untrained = makes and weights is None and _is_random(made, found)
    if isinstance(made, Model):
        model = copy.copy(made)
    elif untrained:
        model = Published(made, card=Card(notes=(_UNTRAINED,)))
    else:
        model = Model(made)
    if weights is not None:
        load_weights(unwrapped(model.net), weights)
    return model


def import_script(path: Path) -> ModuleType:
    """Run a file that may import its siblings. `find_scope(script).activate()` makes them importable by name again."""
    return ImportScope(path.resolve().parent).run_source(path.read_bytes(), path)


def run_source(source: bytes, path: Path) -> ModuleType:
    return ImportScope().run_source(source, path)


def _is_candidate(value: Any, script: ModuleType) -> bool:
    return isinstance(value, nn.Module | Model) or getattr(value, "__module__", None) == script.__name__


def _is_factory(found: Any) -> bool:
    if isinstance(found, type):
        return True
    if isinstance(found, nn.Module | Model) or not callable(found):
        return False
    try:
        inspect.signature(found, annotation_format=Format.STRING).bind()
    except TypeError, ValueError:
        return False
    return True


def _is_random(made: Any, factory: Callable[[], Any]) -> bool:
    """Whether another seed gives other weights."""
    if not isinstance(made, nn.Module):
        return False
    reseed(torch.initial_seed() + 1)
    pairs = zip(made.parameters(), factory().parameters(), strict=True)
    return any(not nn.parameter.is_lazy(ours) and not ours.equal(theirs) for ours, theirs in pairs)
