"""Digests that tell whether a stored run was made with this model and this data."""

import dataclasses
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Callable
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.data import Data
from feint.core.model import Model
from feint.io.source_code import ForeignCode, SourceLocation, locate_source
from feint.io.values import chunks

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HELD = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = set(vars(nn.Module())) - set(_HELD)
_PROBES = 8
_LEGACY_PYTHON_VERSIONS = ("3.14", "3.15")
"""The Python versions on which feint stored digests of bytecode."""


class Fingerprint(str):
    """A digest that also compares equal to the legacy digests of the same object.

    Its value covers the user's functions by their syntax trees. Earlier versions of feint hashed their bytecode, which
    depends on the Python version. Those digests are computed only once a comparison with a stored string fails.
    """

    compute_legacy_digests: Callable[[], list[str | None]]
    """One digest for each of `_LEGACY_PYTHON_VERSIONS`, or None where that interpreter is not on PATH."""

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or (type(other) is str and other in self.compute_legacy_digests())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> Fingerprint:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Code objects cannot be pickled.
        return Fingerprint, (str(self),), {"compute_legacy_digests": self.compute_legacy_digests().copy}


@dataclasses.dataclass(frozen=True)
class _FunctionCode:
    """A leaf of a description: the code of one of the user's functions."""

    code: CodeType
    location: SourceLocation | None


@dataclasses.dataclass(frozen=True)
class _QuotedFingerprint:
    """A leaf of a description: a fingerprint within the object, which counts by its `repr` as any string does."""

    fingerprint: Fingerprint


@dataclasses.dataclass(frozen=True)
class _UnorderedMembers:
    """The description of a set, which is sorted once its members are rendered."""

    members: list[Any]


def fingerprint_data(data: Data) -> str:
    """A SHA-256 digest of the samples, their positions and their labels."""
    first = data.read(data.index[:1])
    labels = None if data.labels is None else _digest(data.labels)
    digest = hashlib.sha256(repr((first.dtype, first.shape, _digest(data.index), labels)).encode())
    for positions in chunks(data.index, first.numel()):
        digest.update(_bytes(data.read(positions)))
    return digest.hexdigest()


def fingerprint_model(model: Model, x: Tensor | None = None) -> str:
    """A SHA-256 digest of a model's bounds, mean and std, and the weights, settings and code in its reach.

    `x` is a sample to take the shape from. With it, the answers of the bound model on fixed inputs count too,
    which covers what cannot be looked into, and state that a call changes, such as a counter, is left out.
    """
    moments = [m if m is None else torch.as_tensor(m).float().reshape(-1).tolist() for m in (model.mean, model.std)]
    contents, answers = _Walk().describe(model.net), None
    if x is not None:
        answers = _answers(model, x)
        contents = _unchanged(contents, _Walk().describe(model.net))
    return hash_description((model.bounds, moments, contents, answers))


def fingerprint(value: Any) -> str:
    """A SHA-256 digest of any object: the tensors, settings and code in its reach."""
    return hash_description(_Walk().describe(value))


def hash_description(description: Any) -> str:
    """The SHA-256 digest of the `repr` of nested lists and tuples, whose leaves may be fingerprints."""
    depends_on_code = False

    def render_portable(leaf: _FunctionCode | Fingerprint) -> Any:
        nonlocal depends_on_code
        depends_on_code = True
        if isinstance(leaf, Fingerprint):
            return str(leaf)
        return _Walk().describe(leaf.code) if leaf.location is None else leaf.location.describe_syntax()

    digest = _hash_rendered(description, render_portable)
    if not depends_on_code:
        return digest
    result = Fingerprint(digest)
    result.compute_legacy_digests = functools.cache(
        lambda: [_hash_legacy(description, version) for version in _LEGACY_PYTHON_VERSIONS]
    )
    return result


def _hash_legacy(description: Any, python_version: str) -> str | None:
    """The digest of the bytecode that `python_version` compiles, or None if that cannot be had."""
    walk, is_complete = _Walk(), True

    def render_legacy(leaf: _FunctionCode | Fingerprint) -> Any:
        nonlocal is_complete
        value: Any
        if isinstance(leaf, Fingerprint):
            value = leaf.compute_legacy_digests()[_LEGACY_PYTHON_VERSIONS.index(python_version)]
        elif python_version == sysconfig.get_python_version():
            value = leaf.code
        else:
            value = leaf.location and leaf.location.compile_with(f"python{python_version}")
        is_complete &= value is not None
        return value if isinstance(leaf, Fingerprint) else walk.describe(value)

    digest = _hash_rendered(description, render_legacy)
    return digest if is_complete else None


def _hash_rendered(description: Any, render_leaf: Callable[[_FunctionCode | Fingerprint], Any]) -> str:
    def render(value: Any) -> Any:
        if isinstance(value, _UnorderedMembers):
            return sorted(repr(render(member)) for member in value.members)
        if isinstance(value, _QuotedFingerprint):
            return repr(render_leaf(value.fingerprint))
        if isinstance(value, _FunctionCode | Fingerprint):
            return render(render_leaf(value))
        return type(value)(map(render, value)) if type(value) in (list, tuple) else value

    return hashlib.sha256(repr(render(description)).encode()).hexdigest()


def _answers(model: Model, x: Tensor) -> list[Any] | None:
    """Each probe's class and the spread of its scores in steps of 2%; None for a random or failing model."""
    low, high = model.bounds
    noise = torch.rand(_PROBES, *x.shape[1:], generator=torch.Generator().manual_seed(0))
    powers = torch.logspace(-1, 1, _PROBES).view(-1, *(1,) * (x.ndim - 1))
    probes = (low + (high - low) * noise**powers).to(model.device, x.dtype)
    draws = []
    for seed in range(2):
        with model.borrowed(seed), torch.no_grad():
            try:
                draws.append(model(probes).cpu().double().nan_to_num(0, 0, 0))
            except Exception:  # a model may refuse inputs that are unlike its data
                return None
    scores, again = draws
    spread = scores.amax(1) - scores.amin(1)
    if ((scores - again).abs().amax(1) > 1e-4 * spread).any():
        return None
    return [scores.argmax(1).tolist(), (50 * spread.clamp_min(1e-4).log()).round().long().tolist()]


def _unchanged(before: Any, after: Any) -> Any:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return list(map(_unchanged, before, after, strict=True))
    return before if before == after else None


class _Walk:
    """Describes an object as nested lists of strings. Libraries count by name, other code in full."""

    def __init__(self) -> None:
        # The objects are kept so that no id is used twice.
        self._seen: dict[int, object] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, Fingerprint):
            return _QuotedFingerprint(value)
        if value is None or isinstance(value, str | bytes | int | float | np.generic | Enum | torch.dtype):
            return repr(value)
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            return _digest(value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        return self._open(value)

    def _open(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            return _UnorderedMembers([self.describe(member) for member in value])
        if isinstance(value, dict):
            # Hooks are kept under numbers that depend on what else the process has done.
            return [[key if isinstance(key, str) else "", self.describe(item)] for key, item in value.items()]
        if isinstance(value, CodeType | ForeignCode):
            return self.describe((value.co_code, value.co_names, value.co_consts))
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, staticmethod | classmethod | property):
            return self.describe(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, type):
            own = [vars(base) for base in value.__mro__ if is_users(base.__module__)]
            members = [{k: v for k, v in m.items() if k == "__call__" or k[:2] != "__"} for m in own]
            return [value.__qualname__, self.describe(members)]
        if isinstance(value, nn.Module):
            module = getattr(value, "_orig_mod", value)
            return self.describe((type(module), {k: v for k, v in vars(module).items() if k not in _BOOKKEEPING}))
        if isinstance(value, ModuleType) or not hasattr(value, "__dict__"):
            return getattr(value, "__name__", type(value).__qualname__)
        acts = callable(value) or hasattr(value, "fit")
        holds = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
        is_open = acts or holds or is_users(type(value).__module__)
        return self.describe((type(value), vars(value) if is_open else None))

    def _function(self, function: FunctionType) -> Any:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        if not is_users(function.__globals__.get("__name__")):
            return [function.__qualname__, self.describe(cells)]
        names = _names(function.__code__)
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for module in [v for v in used if isinstance(v, ModuleType) and is_users(v.__name__)]:
            used += [vars(module)[name] for name in names if name in vars(module)]
        code = _FunctionCode(function.__code__, locate_source(function.__code__))
        return [code, *self.describe((function.__defaults__, function.__kwdefaults__, cells, used))]


def _names(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [name for name in (*code.co_names, *inner) if not name.startswith("__")]


def is_users(name: str | None) -> bool:
    """Whether the module of this name is the user's own code, and no installed library."""
    package = (name or "").partition(".")[0]
    if package == "feint" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.startswith(_INSTALLED) and "site-packages" not in file


def _digest(array: Tensor | np.ndarray) -> str:
    return f"{array.dtype} {tuple(array.shape)} {hashlib.sha256(_bytes(array)).hexdigest()}"


def _bytes(array: Tensor | np.ndarray) -> bytes | memoryview:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    plain = array.detach().dequantize() if array.is_quantized else array.detach().to_dense()
    flat = plain.cpu().reshape(-1).resolve_conj().resolve_neg()
    # One entry counts as contiguous at any stride, which a view in bytes refuses.
    flat = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
