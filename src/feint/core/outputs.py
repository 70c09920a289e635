"""Finding the class scores in what a network returns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.chance import is_clearly_better
from feint.core.errors import InputError

type OutputKey = int | str
type LabelledOutputs = tuple[Mapping[str, Tensor], np.ndarray]

READINGS = ("logit", "probability")
"""The values of `output_key` that say what a single score is."""

_CONVENTIONAL_NAMES = ("logits", "logit", "out", "output", "scores", "probs")


class AmbiguousOutputError(InputError):
    """Several of a model's outputs could be its class scores. `outputs` has them by `output_key`."""

    outputs: dict[str, Tensor]


def as_output(output: Any) -> Tensor:
    """As `select_output` with no key, but of several outputs it takes a conventional name, or else the first."""
    try:
        return select_output(output, None)
    except AmbiguousOutputError as error:
        names = [name for name in _CONVENTIONAL_NAMES if name in error.outputs]
        if isinstance(output, Mapping) and not names:
            raise InputError(f"The model returns a dict of {list(output)}. Name its class scores 'logits'.") from None
        return error.outputs[next(iter(names or error.outputs))]


def select_output(output: Any, key: OutputKey | None) -> Tensor:
    """The output at `key`: an index, a name, or a dotted path of them. With no key, the only one that fits."""
    if key is not None:
        output = _follow_key(output, str(key), key)
    if isinstance(output, Tensor):
        return output
    leaves = _list_leaves(output, "" if key is None else f"{key}.")
    vectors = {name: leaf for name, leaf in leaves.items() if leaf.ndim and has_one_class_axis(leaf)}
    candidates = {name: leaf for name, leaf in vectors.items() if leaf.is_floating_point()} or vectors
    if len(candidates) > 1:
        shapes = ", ".join(f"{name}: {tuple(leaf.shape[1:])}" for name, leaf in candidates.items())
        error = AmbiguousOutputError(
            f"The model has several outputs that could be its class scores ({shapes:.200}). "
            "Select one with feint.Model(net, output_key=...) or --output-key."
        )
        error.outputs = candidates
        raise error
    if not leaves:
        raise InputError(f"The model returns {output!r:.60}, not scores or class numbers.")
    return next(iter((candidates or leaves).values()))


def has_one_class_axis(output: Tensor) -> bool:
    return sum(size > 1 for size in output.shape[1:]) <= 1


def get_declared_reading(key: OutputKey | None) -> str | None:
    reading = str(key).rpartition(".")[2]
    return reading if reading in READINGS else None


def infer_output_key(
    outputs: Mapping[str, Tensor], class_count: int, get_labelled_outputs: Callable[[], LabelledOutputs | None]
) -> str | None:
    """The key of the only one of `outputs` that fits labels of at least `class_count` classes, or None.

    Two heads of one width are never told apart: the more accurate one need not be the one that is deployed.
    """
    rows = {key: output.reshape(len(output), -1) for key, output in outputs.items()}
    widths = {
        key: output.shape[1]
        for key, output in rows.items()
        if not any(_is_softmax(output, other) for other in rows.values() if other is not output)
        and (output.shape[1] >= class_count or class_count == 2 or not output.is_floating_point())
    }
    if len(widths) == 1:
        return next(iter(widths))
    unique = [key for key, width in widths.items() if list(widths.values()).count(width) == 1]
    exact = [key for key in unique if widths[key] == class_count]
    if unique and (labelled := get_labelled_outputs()) is not None:
        is_correct = {key: _predict(labelled[0][key]) == labelled[1] for key in widths}
        for key in widths:
            if all(is_clearly_better(is_correct[key], is_correct[other]) for other in widths if other != key):
                return key if key in unique else None
        exact = [key for key in exact if not any(is_clearly_better(c, is_correct[key]) for c in is_correct.values())]
    return exact[0] if exact else None


def _predict(output: Tensor) -> np.ndarray:
    rows = output.reshape(len(output), -1).cpu()
    if rows.shape[1] > 1:
        return rows.argmax(1).numpy()
    threshold = 0.5 if ((rows >= 0) & (rows <= 1)).all() else 0
    return (rows[:, 0] > threshold if rows.is_floating_point() else rows[:, 0]).numpy()


def _is_softmax(probabilities: Tensor, logits: Tensor) -> bool:
    """The tolerance is relative, since any two confident heads agree in absolute terms."""
    if probabilities.shape != logits.shape or (probabilities > 0).sum() <= len(probabilities):
        return False
    return torch.allclose(probabilities.float(), logits.float().softmax(1), rtol=1e-4, atol=1e-30)


def _get_children(output: Any) -> dict[str, Any] | None:
    """The members of a container of outputs, or None for an array, which may be a list of rows."""
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if isinstance(output, tuple) or (isinstance(output, list) and any(map(_is_batch, output))):
        names = getattr(output, "_fields", range(len(output)))
        return dict(zip(map(str, names), output, strict=True))
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    return dict(vars(output)) if hasattr(output, "__dataclass_fields__") else None


def _is_batch(value: Any) -> bool:
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) > 1


def _list_leaves(output: Any, prefix: str) -> dict[str, Tensor]:
    children = None if isinstance(output, Tensor) else _get_children(output)
    if children is None:
        try:
            return {prefix[:-1]: output if isinstance(output, Tensor) else torch.as_tensor(np.array(output))}
        except TypeError, ValueError:
            return {}
    names = [name for name in ("logits", "logit") if children.get(name) is not None][:1] or children
    return {key: leaf for name in names for key, leaf in _list_leaves(children[name], f"{prefix}{name}.").items()}


def _follow_key(output: Any, path: str, key: OutputKey) -> Any:
    children = _get_children(tuple(output) if isinstance(output, list) and path not in READINGS else output)
    if not path or (path in READINGS and path not in (children or ())) or (children is None and path == "0"):
        return output
    children = children or {}
    by_index = {str(index): list(children.values())[index] for index in range(-len(children), len(children))}
    # A name may have dots in it, as those of ONNX do.
    for name, child in sorted((by_index | children).items(), key=lambda item: -len(item[0])):
        if f"{path}.".startswith(f"{name}."):
            return _follow_key(child, path[len(name) + 1 :], key)
    choices = f"Give one of {list(children)}." if children else "It has only one, so leave that out."
    raise InputError(f"output_key={key!r} names no output of the model. {choices}")
