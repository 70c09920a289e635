"""Telling the model that a defense was fitted for from any other, whatever its file, device or precision."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from feint.core.modes import evaluating
from feint.core.seeding import seeded
from feint.defenses.stack import Classifier, Defended

Signature = list[float]
"""Some of a model's scores on fixed noise. It is empty for a random model, which has none to tell it by."""

_PROBES, _COLUMNS = 4, 16
_TOLERANCE = 0.05  # of the scores' spread; bfloat16 stays below it
_matched: WeakKeyDictionary[Defended, list[Signature]] = WeakKeyDictionary()


def signature_of(model: Classifier, shape: Sequence[int], device: torch.device) -> Signature:
    first, second = (_answers(model, shape, device, seed) for seed in range(2))
    return first if _alike(first, second, _TOLERANCE / 10) else []


def matches(model: Classifier, signature: Signature, shape: Sequence[int], device: torch.device) -> bool:
    """Whether the model has this signature. Each defended model is asked once."""
    known = _matched.setdefault(model.stack, [[]])
    if signature not in known and _alike(signature, _answers(model, shape, device, 0), _TOLERANCE):
        known.append(signature)
    return signature in known


def _answers(model: Classifier, shape: Sequence[int], device: torch.device, seed: int) -> Signature:
    noise = torch.rand(_PROBES, *shape, generator=torch.Generator().manual_seed(0))
    probes = noise ** torch.logspace(0, 1, _PROBES).view(-1, *(1,) * len(shape))
    bare = replace(model, start=len(model.stack.defenses))
    with seeded(seed=seed), evaluating(model.net), torch.no_grad():
        scores = bare(probes.to(device))[:, :_COLUMNS].nan_to_num(0, 0, 0)
    return (scores - scores.mean(1, keepdim=True)).flatten().tolist()


def _alike(first: Signature, second: Signature, tolerance: float) -> bool:
    one, other = torch.tensor(first), torch.tensor(second)
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * one.norm())
