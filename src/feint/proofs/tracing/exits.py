"""The ways in which a model can read a tensor with no kernel that a trace would see."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.twin.tape import EXITS, name_of, tensors_in

READS = "reads values into Python, so that its path may depend on the input"

_EXITS = {
    *EXITS,
    *("__cuda_array_interface__", "__dlpack__", "__reduce_ex__", "storage", "untyped_storage"),
    *("const_data_ptr", "data_ptr"),
    *("apply_", "map_", "map2_"),
    *("__format__", "__repr__"),
}
_MAKERS = {"as_tensor", "asarray", "new", "new_tensor", "tensor"}
"""These read a list of tensors as plain numbers."""
_INDEXERS = {"__getitem__", "tensor_split"}
"""These may read all but their first argument so."""
_NUMBERS = {"__bool__", "__complex__", "__float__", "__index__", "__int__", "item"}


class Watcher(Protocol):
    busy: bool

    def follows(self, tensor: Tensor) -> bool: ...

    def refuse(self, what: str) -> None: ...


class Exits(TorchFunctionMode):
    """Refuses each call from Python that reads a tensor which depends on the input in one of those ways."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not self._watcher.busy and any(map(self._watcher.follows, tensors_in(_read_by(name, args, kwargs)))):
            self._watcher.refuse(f"leaves PyTorch ({name.strip('_')})" if name in _EXITS else READS)
        return func(*args, **kwargs)


def _read_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = [*args, *kwargs.values()]
    if name in _MAKERS:
        return [part for part in given if isinstance(part, list | tuple)]
    if name in _INDEXERS:
        return given[bool(args) :]
    return given if name in _EXITS or name in _NUMBERS else []


def overlap(tensors: Iterable[Tensor], owners: Iterable[Tensor]) -> bool:
    """Whether any tensor has borrowed the memory of one of `owners`, as through DLPack."""
    stores = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    borrowed = [store for store in stores if not store.resizable()]
    return bool(borrowed) and any(
        store._cdata != own._cdata and 0 <= store.data_ptr() - own.data_ptr() < own.nbytes()
        for own in map(Tensor.untyped_storage, owners)
        for store in borrowed
    )
