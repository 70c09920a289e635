"""Finding the state dict in a checkpoint that fits a module, and loading it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from feint.core.errors import InputError
from feint.io.models.checkpoint import LazyTensor, open_checkpoint, refusing_damage, walk_containers
from feint.io.paths import at_home

Weights = str | os.PathLike[str] | None
_State = dict[str, LazyTensor]

_WRAPPERS = ("module", "_orig_mod")
_MAX_CANDIDATES = 256
# The attributes of a training wrapper, such as a LightningModule, that have no part in the model's output.
_TRAINING_ONLY = re.compile(
    r"(.*_)?(loss|losses|criterion|metrics?|acc|accuracy|ema|n_averaged|total_ops|total_params)(_.*)?", re.IGNORECASE
)


@dataclass(frozen=True)
class KeyedWeights(os.PathLike[str]):
    """A checkpoint with the `weights_key` of one state dict in it. It is accepted wherever `Weights` are."""

    path: str | os.PathLike[str]
    key: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__


def attach_key(weights: Weights, weights_key: str | None) -> Weights:
    if weights_key is None:
        return weights
    if weights is None:
        raise InputError(f"weights_key={weights_key!r} selects a state dict in a checkpoint. Give that as weights.")
    return KeyedWeights(weights, str(weights_key))


@dataclass(frozen=True)
class _Candidate:
    """The tensors of one dict in a checkpoint whose keys start with `prefix`."""

    key_path: str
    prefix: str
    siblings: _State

    @property
    def name(self) -> str:
        return f"{self.key_path}.{self.prefix}".strip(".")

    def get_state(self) -> _State:
        return {key[len(self.prefix) :]: value for key, value in self.siblings.items() if key.startswith(self.prefix)}


class _Schema:
    """The keys and shapes that a module expects, without what wrappers add to the keys."""

    def __init__(self, net: nn.Module) -> None:
        state = net.state_dict(keep_vars=True)
        self.own_keys = _strip_wrappers({key: key for key in state if isinstance(state[key], Tensor)})
        self.strips_wrappers = not any(map(_has_wrapper, self.own_keys))
        self.tensors = {key: state[own_key] for key, own_key in self.own_keys.items()}
        groups = defaultdict[int, list[str]](list)
        for key, tensor in self.tensors.items():
            # Batch norm's step counter has no part in the output, and old files lack it.
            if not key.endswith("num_batches_tracked"):
                groups[id(tensor)].append(key)
        # The keys of each tensor. Of tied weights, safetensors stores only one.
        self.aliases = list(groups.values())

    def find_missing(self, state: _State, prefix: str = "") -> Iterator[str]:
        return (keys[0] for keys in self.aliases if not any(prefix + key in state for key in keys))

    def find_prefixes(self, state: _State) -> Iterator[str]:
        anchors = self.aliases[0] if self.aliases else []
        prefixes = [key.removesuffix(anchor) for key in state for anchor in anchors if key.endswith(f".{anchor}")]
        return (prefix for prefix in dict.fromkeys(["", *prefixes]) if not any(self.find_missing(state, prefix)))

    def find_mismatch(self, state: _State) -> str | None:
        for key in sorted(self.tensors.keys() & state.keys()):
            if nn.parameter.is_lazy(self.tensors[key]):
                continue
            expected, actual = tuple(self.tensors[key].shape), state[key].shape
            # Before PyTorch 0.4 a scalar had shape (1,).
            if expected != actual and (expected, actual) != ((), (1,)):
                return f"size mismatch for {key}: the file has {actual} and the model {expected}"
        return None


def load_weights(net: Any, file: str | os.PathLike[str], unused_prefixes: tuple[str, ...] = ()) -> nn.Module:
    """Fill `net`. Every weight of the model must be in the file, and the other way round, but for `unused_prefixes`."""
    if not isinstance(net, nn.Module):
        raise InputError(f"Weights go into a torch module, and the model is a {type(net).__name__}.")
    path, schema = at_home(file), _Schema(net)
    weights_key = file.key if isinstance(file, KeyedWeights) else None
    with open_checkpoint(path) as content, refusing_damage(path):
        states = _find_state_dicts(content, schema, path)
        state = _select_state(states, schema, weights_key, unused_prefixes, path)
        tensors = {schema.own_keys[key]: state[key].load() for key in schema.own_keys.keys() & state.keys()}
    try:
        net.load_state_dict(net.state_dict() | tensors)
    except RuntimeError as error:
        raise _make_misfit_error(path, str(error).splitlines()[-1].strip().rstrip(".")) from None
    return net


def _find_state_dicts(content: Any, schema: _Schema, path: Path) -> list[tuple[str, _State]]:
    states = []
    for key_path, container in walk_containers(content):
        items = container.items() if isinstance(container, dict) else ()
        if state := {str(key): value for key, value in items if isinstance(value, LazyTensor)}:
            states.append((key_path, _strip_wrappers(state) if schema.strips_wrappers else state))
    if not states:
        raise InputError(
            f"{path} holds no state dict, and unpickling other objects, such as a whole module, could run code.\n"
            "Where you trust it, load it and export the weights: torch.save(net.state_dict(), 'weights.pt')."
        )
    return states


def _select_state(
    states: list[tuple[str, _State]],
    schema: _Schema,
    weights_key: str | None,
    unused_prefixes: tuple[str, ...],
    path: Path,
) -> _State:
    found = (_Candidate(key, prefix, state) for key, state in states for prefix in schema.find_prefixes(state))
    complete = list(islice(found, _MAX_CANDIDATES))
    if not complete:
        state = max((state for _, state in states), key=lambda state: len(state.keys() & schema.tensors.keys()))
        missing, extra = sorted(schema.find_missing(state)), sorted(state.keys() - schema.tensors.keys())
        raise _make_misfit_error(path, f"it lacks {_summarize(missing)} and has {_summarize(extra)} to spare")

    def find_extra(state: _State) -> list[str]:
        extra = (key for key in state.keys() - schema.tensors.keys() if not key.startswith(unused_prefixes))
        return sorted(key for key in extra if not _is_training_only(key))

    def find_fault(candidate: _Candidate) -> str | None:
        state = candidate.get_state()
        # A second copy of the model, such as a teacher, may be nested in the first.
        copies = tuple(
            other.prefix.removeprefix(candidate.prefix)
            for other in complete
            if other.siblings is candidate.siblings and other is not candidate
            if other.prefix.startswith(candidate.prefix)
        )
        extra = [key for key in find_extra(state) if not key.startswith(copies)]
        return f"it has {_summarize(extra)} to spare" if extra else schema.find_mismatch(state)

    faults = [find_fault(candidate) for candidate in complete]
    fitting = [candidate for candidate, fault in zip(complete, faults, strict=True) if fault is None]
    if not fitting:
        raise _make_misfit_error(path, str(faults[0]))
    selected = fitting if weights_key is None else _match_key(fitting, weights_key, path)
    first, *others = (candidate.get_state() for candidate in selected)
    if not all(_are_equal(first, other, schema) for other in others):
        raise InputError(
            f"{path} holds different weights under each of {[candidate.name for candidate in selected][:20]}. "
            "Select one with weights_key or --weights-key."
        )
    # Layers beside the prefix, such as a normalization or a head, were part of the model that was trained.
    siblings = selected[0].siblings
    prefixes = tuple(candidate.prefix for candidate in fitting if candidate.siblings is siblings)
    outside = sorted(key for key in siblings if not key.startswith(prefixes) and not _is_training_only(key))
    if outside and weights_key is None:
        raise InputError(
            f"{path} fits the model under {selected[0].name!r}, but has {_summarize(outside)} to spare beside that.\n"
            f"Add those layers to the model or, if it does not need them, give weights_key={selected[0].name!r}."
        )
    return first


def _match_key(candidates: list[_Candidate], weights_key: str, path: Path) -> list[_Candidate]:
    """The candidates that have `weights_key` as their name or, failing that, as whole components of it."""
    key = _strip_key(weights_key.strip("."))
    exact = [candidate for candidate in candidates if candidate.name in (weights_key, key)]
    matches = exact or [candidate for candidate in candidates if f".{key}." in f".{candidate.name}."]
    if not matches:
        raise InputError(
            f"weights_key={weights_key!r} names no state dict in {path} that fits the model. "
            f"Give one of {[candidate.name for candidate in candidates][:20]}."
        )
    return matches


def _are_equal(first: _State, second: _State, schema: _Schema) -> bool:
    keys = schema.tensors.keys() & (first.keys() | second.keys())
    return all(key in first and key in second and first[key].load().equal(second[key].load()) for key in keys)


def _is_training_only(key: str) -> bool:
    return bool(_TRAINING_ONLY.fullmatch(key.partition(".")[0])) or key.endswith("num_batches_tracked")


def _has_wrapper(key: str) -> bool:
    return _strip_key(key) != key


def _strip_key(key: str) -> str:
    """`key` without what DataParallel and torch.compile add to it."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _strip_wrappers[T](state: dict[str, T]) -> dict[str, T]:
    """A layer of the model's own may be called "module", and two keys must never become one."""
    stripped = {_strip_key(key): value for key, value in state.items()}
    return stripped if len(stripped) == len(state) else state


def _make_misfit_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} does not fit the model: {cause}. Give the architecture that it was saved from.")


def _summarize(keys: list[str]) -> str:
    return f"{len(keys)} ({', '.join(keys[:2])}{', ...' * (len(keys) > 2)})" if keys else "none"
