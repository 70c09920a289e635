"""Objects as bytes for a worker, which has feint and the user's libraries but none of their files."""

import functools
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn

import feint
from feint.core import pickling
from feint.core.errors import InputError, brief
from feint.core.model import Model
from feint.io.fingerprint import is_users

_CACHED = type(functools.cache(len))


def versions() -> dict[str, str]:
    """What decides results, and so must be the same on every worker."""
    return {"feint": feint.__version__, "torch": torch.__version__.partition("+")[0]}


def pack(value: Any) -> bytes:
    """For data, and for feint's own objects."""
    return _dump(value, (), None)


def pack_with_code(value: Any, swaps: Sequence[tuple[Any, Any]] = (), lift: bool = False) -> bytes:
    """With the classes and functions of the user's own modules, as they are now.

    Each of `swaps` is an object and what goes in its place. With `lift`, modules and models arrive on the GPU.
    """
    try:
        with _by_value([module for module in list(sys.modules.values()) if _is_users(module)]):
            return _dump(value, swaps, "cuda" if lift else None)
    except Exception as error:  # pickling fails in many ways
        raise InputError(
            f"The model cannot be sent to other processes ({brief(error)}).\n"
            "Let it hold no open file, lock or session, or use one device and no cluster."
        ) from error


def unpack(packed: bytes) -> Any:
    """What was on any GPU arrives on the first, since a worker sees only its own."""
    try:
        value, movable, device = torch.load(io.BytesIO(packed), _relocate, weights_only=False)
    except ImportError as error:
        raise InputError(f"A worker lacks the library {error.name}. Install it on every machine.") from error
    for part in movable:
        _move(part, device)
    return value


def _dump(value: Any, swaps: Sequence[tuple[Any, Any]], device: str | None) -> bytes:
    swapped, movable = {id(old): new for old, new in swaps}, []

    class Pickler(pickling.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if id(part) in swapped:
                return _same, (swapped[id(part)],)
            if device and isinstance(part, nn.Module | Model):
                movable.append(part)
            return _reduce(part) or super().reducer_override(part)

    file = io.BytesIO()
    # `movable` has been filled by the time that its turn comes.
    torch.save((value, movable, device), file, SimpleNamespace(__name__="cloudpickle", Pickler=Pickler), 5)
    return file.getvalue()


def _reduce(part: Any) -> Any:
    """For what would not pickle, or not arrive right."""
    if isinstance(part, torch.device) and part.type == "cuda":
        return torch.device, ("cuda", 0)
    if isinstance(part, nn.Module) and nn.utils.parametrize.is_parametrized(part):
        return object.__new__, (type(part),), vars(part)
    if isinstance(part, _CACHED) and is_users(part.__module__):
        return functools.cache, (part.__wrapped__,)
    return None


def _same(value: Any) -> Any:
    return value


def _relocate(storage: Any, location: str) -> Any:
    return (storage.cuda(0) if torch.cuda.is_available() else storage) if location.startswith("cuda") else None


def _move(part: nn.Module | Model, device: str) -> None:
    if isinstance(part, Model):
        part.device = torch.device(device, 0)
        if part._affine is not None:
            part._affine = part._affine[0].to(device), part._affine[1].to(device)
    else:
        part.to(device)


def _is_users(module: Any) -> bool:
    own = vars(module) if isinstance(module, ModuleType) else {}  # lazy modules load on any attribute
    file, name = own.get("__file__"), own.get("__name__")
    source = isinstance(file, str) and file.endswith(".py") and "-packages" not in file
    return source and is_users(name) and sys.modules.get(name or "") is module


@contextmanager
def _by_value(modules: Sequence[ModuleType]) -> Iterator[None]:
    new = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in new:
            cloudpickle.register_pickle_by_value(module)
        yield
    finally:
        for module in new:
            with suppress(ValueError):  # one that has two names
                cloudpickle.unregister_pickle_by_value(module)
