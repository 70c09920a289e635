"""A module's tree of layers as JSON, from which it is made again with no constructor and no pickle."""

import argparse
import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.io.models.definitions import Definitions, Indescribable, importable, is_own

_BLANK = vars(nn.Module())
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_LARGEST_INLINE = 1 << 18
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Drawing:
    """Describes values. Tensors in `state` go by their names, and the user's own code goes to `definitions`."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.definitions = Definitions()
        self._names = {id(tensor): name for name, tensor in state.items()}
        self._objects: dict[int, int] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return {"enum": [self.describe(type(value)), value.name]}
        if isinstance(value, np.generic):
            return self.describe(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is list:
            return list(map(self.describe, value))
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: self.describe(list(value))}
        if type(value) in _MAPPINGS.values():
            return {type(value).__name__: self.describe(list(map(list, value.items())))}
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype | torch.memory_format):
            return {"import": str(value).replace(".", ":")}
        if isinstance(value, torch.device):
            return {"device": "cpu"}
        if isinstance(value, partial):
            return {"partial": self.describe([value.func, value.args, value.keywords])}
        if _is_record(type(value)):
            return self._object(value)
        return {"own": self.definitions.add(value)} if is_own(value) else {"import": importable(value)}

    def _tensor(self, tensor: Tensor) -> Any:
        if id(tensor) in self._names:
            return {"parameter" if isinstance(tensor, nn.Parameter) else "buffer": self._names[id(tensor)]}
        if tensor.numel() > _LARGEST_INLINE:
            raise Indescribable("a large tensor that is not in its state dict")
        return {"tensor": self.describe([tensor.flatten().tolist(), tensor.dtype, tensor.shape])}

    def _object(self, value: Any) -> Any:
        if id(value) in self._objects:
            return {"again": self._objects[id(value)]}
        self._objects[id(value)] = len(self._objects)
        held = vars(value)
        if isinstance(value, nn.Module):
            if any(held[hooks] for hooks in _HOOKS):
                raise Indescribable(f"a hook on a {type(value).__name__}")
            held = {name: item for name, item in held.items() if name not in _BLANK or (item and "hook" not in name)}
        if isinstance(value, nn.RNNBase):
            held.pop("_flat_weight_refs")
        kind = self.describe(type(value))
        return {"object": [kind, {name: self.describe(item) for name, item in held.items()}]}


class Building:
    """Makes what `Drawing` described, from the tensors in `state` and the user's own code in `own`."""

    def __init__(self, state: Mapping[str, Tensor], own: Mapping[str, Any]) -> None:
        self._state, self._own = state, own
        self._parameters: dict[str, nn.Parameter] = {}
        self._objects: list[Any] = []

    def make(self, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return list(map(self.make, entry)) if isinstance(entry, list) else entry
        ((tag, content),) = entry.items()
        if tag == "object":
            return self._object(*content)
        content = self.make(content)
        match tag:
            case "parameter":
                tensor = self._state[content]
                return self._parameters.setdefault(content, nn.Parameter(tensor, tensor.is_floating_point()))
            case "buffer":
                return self._state[content]
            case "tensor":
                return torch.tensor(content[0], dtype=content[1]).reshape(content[2])
            case "again":
                return self._objects[content]
            case "own":
                return self._own[content]
            case "import":
                module, _, name = content.partition(":")
                return getattr(import_module(module), name)
            case "enum":
                return content[0][content[1]]
            case "partial":
                return partial(content[0], *content[1], **content[2])
        makers: dict[str, Any] = {**_SEQUENCES, **_MAPPINGS, "float": float, "device": torch.device}
        return makers[tag](content)

    def _object(self, described: Any, held: dict[str, Any]) -> Any:
        kind = self.make(described)
        if not _is_record(kind):
            raise TypeError(f"{kind} is no layer")
        self._objects.append(value := kind.__new__(kind))
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        vars(value).update({name: self.make(item) for name, item in held.items()})
        if isinstance(value, nn.RNNBase):
            value._init_flat_weights()
        return value


def _is_record(kind: type) -> bool:
    """Whether an object of this class is all in its attributes."""
    return issubclass(kind, nn.Module | SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(kind)
