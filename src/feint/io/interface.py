"""Refusing models that are not a stateless function of one floating-point batch, each with its remedy."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.precision import to_float64
from feint.io.source import SEVERAL_INPUTS, Source
from feint.io.wrappers import unwrapped


def check_one_input(model: Model) -> None:
    net = unwrapped(model.net)
    if isinstance(net, nn.Module):
        # A hook or its own __call__ may supply the other arguments.
        if net._forward_pre_hooks or type(net).__call__ is not nn.Module.__call__:
            return
        net = net.forward
    try:
        parameters = inspect.signature(net, follow_wrapped=False, annotation_format=Format.STRING).parameters.values()
    except TypeError, ValueError:
        return
    names = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(names) > 1:
        raise InputError(
            f"The model takes {len(names)} inputs ({', '.join(names)}), and feint passes one.\n{SEVERAL_INPUTS}"
        )


def check_not_tokens(model: Model, source: Source, index: np.ndarray) -> None:
    """Call it once the data was refused: integers that the model takes only as such are indices, and no pixels."""
    stored = source.read(index[:2])
    if stored.is_floating_point() or source.decoded:
        return
    x = stored.to(next((tensor.device for tensor in model.tensors()), stored.device))
    if _call(model, lambda: model.net(x.long())) is not None and _call(model, lambda: model.net(x.float())) is None:
        raise InputError(
            f"The model takes integer tokens ({stored.dtype}), and attacks on arrays change real numbers.\n"
            "Give their embeddings as x, with bounds, and the layers after the embedding as the model. "
            "Or give strings, a function of a list of strings, and feint.Words(0.2)."
        )


class StateSnapshot:
    """The attributes of a model before its first call, to detect state that changes its output."""

    def __init__(self, model: Model) -> None:
        self._saved = [
            (namespace, {key: (value, _copy_container(value)) for key, value in namespace.items()})
            for namespace in _list_namespaces(unwrapped(model.net))
        ]
        self._arrays = self._list_state()
        self._buffers = [
            (array, array.detach().clone())
            for array in self._arrays
            if type(array) is Tensor and array.layout == torch.strided and not array.is_meta
        ]

    def check_stateless(self, model: Model, x: Tensor) -> None:
        """Refuse a bound model whose output for `x` depends on earlier calls. Only one that has changed is called."""

        def compute_output(x: Tensor) -> Tensor | None:
            return _call(model, lambda: model.raw(x).clone())

        are_same = list(map(id, self._arrays)) == list(map(id, self._list_state()))
        if are_same and all(buffer.equal(content) for buffer, content in self._buffers):
            return
        first, _, again = map(compute_output, (x, x.roll(1, 0), x))
        if _are_close(first, again):  # a cache, or a record of activations
            return
        # A model with a random generator of its own does not repeat even from the same state.
        outputs = []
        for _ in range(2):
            self._restore()
            outputs.append(compute_output(x))
        self._restore()
        if _are_close(*outputs):
            raise InputError(
                "The model keeps state between calls, so its output for a sample depends on earlier inputs.\n"
                "Reset that state at the start of its forward pass."
            )

    def _list_state(self) -> list[Any]:
        return [array for namespace, _ in self._saved for value in namespace.values() for array in _list_arrays(value)]

    def _restore(self) -> None:
        for namespace, saved in self._saved:
            for key in namespace.keys() - saved.keys():
                del namespace[key]
            for key, (value, content) in saved.items():
                namespace[key] = value
                if content is not value:
                    value.clear()
                    (value.extend if isinstance(value, list) else value.update)(content)
        for buffer, content in self._buffers:
            if not buffer.equal(content):
                buffer.data = content.clone()


def _list_namespaces(net: Any) -> list[dict[str, Any]]:
    """The attributes of a module's layers, of a callable object, or of the modules that a function refers to."""
    owners = [getattr(net, "__self__", net)]
    if inspect.isfunction(net):
        with suppress(ValueError):  # an empty cell
            variables = inspect.getclosurevars(net)
            owners += [
                v for v in (*variables.nonlocals.values(), *variables.globals.values()) if isinstance(v, nn.Module)
            ]
    parts = [part for owner in owners for part in (owner.modules() if isinstance(owner, nn.Module) else [owner])]
    return [vars(part) for part in parts if isinstance(getattr(part, "__dict__", None), dict)]


def _copy_container(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _list_arrays(value: Any) -> list[Any]:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [member for member in members if isinstance(member, Tensor | np.ndarray)]


def _are_close(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(to_float64(first), to_float64(second), 1e-4, 1e-6, equal_nan=True)


def _call(model: Model, forward: Callable[[], Any]) -> Any:
    """The result of `forward`, or None if it raises."""
    with model.borrowed(), torch.no_grad(), suppress(Exception):
        return forward()
    return None
