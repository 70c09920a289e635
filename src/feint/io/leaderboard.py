"""Adversarial examples in the form that RobustBench accepts as an external evaluation."""

import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feint.core import atomic
from feint.core.errors import InputError, brief
from feint.io.paths import at_home, spec_of

if TYPE_CHECKING:
    from feint.core.result import Result

_CIFAR_TEST_SET = re.compile(r"torchvision:cifar[-_]?(100?)(:test)?", re.IGNORECASE)


def resolve_leaderboard_data(data: Any) -> str:
    """Return the `robustbench:` name of the leaderboard's samples in `data`."""
    spec = spec_of(data) or ""
    if spec.startswith("robustbench:"):
        return spec
    if match := _CIFAR_TEST_SET.fullmatch(spec):
        return f"robustbench:cifar{match[1]}"
    if spec and at_home(spec).is_dir():
        return f"robustbench:imagenet:{spec}"
    raise InputError(
        "leaderboard=True takes torchvision:CIFAR10, torchvision:CIFAR100 or the directory of ImageNet's validation "
        f"images as data, not {spec or type(data).__name__!r}."
    )


def has_leaderboard_examples(result: Result) -> bool:
    """Whether `result` has an RGB example for each of a leaderboard's samples, from the first on."""
    model, data = result.settings.model or "", result.settings.data or ""
    is_zoo_test = model.startswith("robustbench:") and _CIFAR_TEST_SET.fullmatch(data) is not None
    return (
        (is_zoo_test or data.startswith("robustbench:"))
        and not (result.cutoff or result.settings.smoothing)
        and np.array_equal(result.rows.index, np.arange(result.samples))
        and _is_rgb(result.adversarial)
    )


def _is_rgb(examples: Any) -> bool:
    return isinstance(examples, torch.Tensor) and examples.ndim == 4 and 3 in (examples.shape[1], examples.shape[3])


def save_leaderboard_examples(result: Result, file: str | os.PathLike[str]) -> None:
    """Write a `.pt` file of one float32 tensor, shaped (samples, 3, height, width), with values in [0, 1].

    Row i is the example for sample i of the test set, or that sample itself where none was found. So `result` must
    cover the data from its first sample on, as a run on `robustbench:DATASET` does.
    """
    examples = result.adversarial
    if not _is_rgb(examples):
        raise InputError("RobustBench takes examples for RGB images, and this run has other samples.")
    if not np.array_equal(result.rows.index, np.arange(len(examples))):
        raise InputError(
            f"The run covers a subset of {len(examples)} samples, whose rows do not match those of the test set. "
            "Give robustbench:DATASET as the data or leave out limit, and let the run finish."
        )
    examples = examples if examples.shape[1] == 3 else examples.movedim(-1, 1)
    # A copy, since torch.save writes the whole storage of a view.
    examples = examples.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    low, high = result.settings.bounds
    try:
        with atomic.writing(at_home(file)) as stream:
            torch.save(examples.sub_(low).div_(high - low), stream)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot write {file} ({brief(error)}). Check its directory and the free space.") from None
