"""The classes that a targeted attack aims for."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from feint.core.data import Data
from feint.core.errors import InputError
from feint.io.classes import match

type Target = int | str | Sequence[int] | Sequence[str] | np.ndarray | Tensor


def resolve(target: Target, data: Data, classes: int, limited: bool) -> np.ndarray:
    """One class number, or one for each sample in the source, even where the job is `limited` to some."""
    given = np.asarray(target.tolist() if isinstance(target, Tensor) else target)
    if given.dtype.kind == "U":
        numbers = {name: _number(str(name), data) for name in dict.fromkeys(given.flat)}
        given = np.array([numbers[name] for name in given.flat]).reshape(given.shape)
    if given.dtype.kind not in "iuf" or given.ndim > 1 or (given != given.round()).any():
        raise InputError(f"A target is a class number or name, or one for each sample, not {target!r:.60}.")
    wrong = given[(given < 0) | (given >= classes)]
    if wrong.size:
        raise InputError(f"The target {wrong[0]:g} is not among the model's classes, 0 to {classes - 1}.")
    given = given.astype(np.int64)
    if given.ndim == 0:
        return given
    if len(given) <= data.index.max() or (not limited and len(given) != len(data)):
        raise InputError(f"There are {len(given)} targets. Give one class, or one for each sample in the data.")
    return given


def _number(name: str, data: Data) -> int:
    names = list(data.class_names or ())
    if name.removeprefix("-").isdecimal():
        return int(name)
    if numbers := match([name], names):
        return numbers[0]
    choices = f"Use its number, or a name such as {names[0]!r}." if names else "Use its number."
    raise InputError(f"No class is named {name!r}. {choices}")
