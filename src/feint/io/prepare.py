"""From what the user typed to a bound model and checked data."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.model import Cost, Model
from feint.core.oracle import Oracle
from feint.core.outputs import AmbiguousOutputError
from feint.core.process_lock import lock_process_state
from feint.core.threat import Bounds
from feint.io.card import card_of
from feint.io.interface import StateSnapshot, check_not_tokens, check_one_input
from feint.io.labels import Labels
from feint.io.layout import Layout, fit
from feint.io.models import Moments, Weights, load_model
from feint.io.readers import open_data
from feint.io.source import Source
from feint.io.values import as_inputs, check_values, interpret_uint8

_BATCH = 256
_RESIZE = "If its images were resized for training, give that size: --resize 224, or feint.io.resized(net, 224)."


@lock_process_state()
def prepare(
    model: Any,
    data: Any,
    *,
    weights: Weights = None,
    bounds: Bounds | None = None,
    mean: Moments = None,
    std: Moments = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    train: bool = False,
) -> tuple[Model, Data]:
    """Load a model and its data, or say why they cannot be used together.

    `limit` takes a random sample that depends on `seed`, kept in the order of the source. Of data that holds
    several splits it takes the test data, or with `train` the training data.
    """
    check_limit(limit)
    with torch.inference_mode(False):
        loaded = load_model(model, weights=weights, bounds=bounds, mean=mean, std=std, device=device)
        check_one_input(loaded)
        errors, snapshot = [], StateSnapshot(loaded)
        for source in open_data(data, card_of(loaded).framing, train):
            index = choose(source.count, source.origin, limit, seed)
            index = np.arange(len(index)) if source.is_shuffled else index
            labels, stored = Labels.read(source, index), source
            try:
                source = interpret_uint8(source, index, loaded.bounds)
                # A model must not be blamed for failing on bad samples.
                check_values(source, index[:4], loaded.bounds)
            except InputError:
                check_not_tokens(loaded, stored, index)
                raise
            classes = 0 if labels is None else max(int(labels.numbers.max()) + 1, len(source.classes or ()))
            try:
                sample = partial(_sample, source, index, labels, loaded.bounds)
                # A function shows no weights, so it is taken to be where its data is.
                home = source.read(index[:1]).device
                bound, layout = fit(loaded, sample, classes, device if device or loaded.tensors() else home)
            except AmbiguousOutputError:
                raise
            except InputError as error:
                check_not_tokens(loaded, stored, index)
                unsized = source.decoded and isinstance(data, str | os.PathLike) and card_of(loaded).framing is None
                errors.append(InputError(f"{error}\n{_RESIZE}") if unsized and error.__cause__ else error)
                continue
            snapshot.check_stateless(bound, layout.arrange(sample(4)[0]).to(bound.device))
            if labels is not None:
                labels = labels.for_model(bound, source, index)
                if bound.output == "labels":
                    bound.classes = max(bound.classes, int(labels.numbers.max()) + 1)
            check_values(source, index, bound.bounds)
            samples = _assemble(bound, source, index, labels, layout)
            if labels is None and bound.output == "labels":
                bound = bound.bind(samples.read(index[:4]), _classes_answered(bound, samples), bound.device)
            bound.cost = Cost()
            return bound, samples
    raise errors[0]


def _classes_answered(model: Model, data: Data) -> int:
    """Classes beyond those that a label-only model is known to have share one column, so no sample may be of one."""
    oracle = Oracle(model, lambda x: model.raw(x).reshape(-1, 1).float(), model.batch, 1)
    with model.borrowed():
        batches = np.split(data.index, range(_BATCH, len(data), _BATCH))
        highest = (oracle.scores(data.read(rows).to(model.device)).nan_to_num(0, 0, 0).max() for rows in batches)
        return max(model.classes, int(max(highest)) + 1)


def check_limit(limit: object) -> None:
    if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
        raise InputError(f"The limit must be a number of samples from 1 up, not {limit!r}.")


def choose(count: int, origin: str, limit: int | None, seed: int) -> np.ndarray:
    """The positions of a seeded sample from a source of `count`, in order."""
    if count == 0:
        raise InputError(f"There are no samples in {origin}.")
    if limit is None or limit >= count:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed % 2**64).permutation(count)[:limit])


def _sample(
    source: Source, index: np.ndarray, labels: Labels | None, bounds: Bounds, count: int
) -> tuple[Tensor, np.ndarray | None]:
    return as_inputs(source.read(index[:count]), bounds), None if labels is None else labels.numbers[:count]


def _assemble(model: Model, source: Source, index: np.ndarray, labels: Labels | None, layout: Layout) -> Data:
    card, bounds = card_of(model), model.bounds

    def read(positions: np.ndarray) -> Tensor:
        positions = np.asarray(positions, dtype=np.int64)
        with torch.inference_mode(False):
            stored = source.read(positions) if len(positions) else source.read(index[:1])[:0]
            return layout.arrange(as_inputs(stored, bounds))

    notes = [*card.notes, *source.notes, layout.note]
    shape = read(index[:1]).shape
    if card.framing and len(shape) == 4 and shape[2:] != card.framing.size:
        size = "{} by {}".format(*card.framing.size)
        notes.append(f"The model resizes and crops inputs to {size} pixels. The budget applies before that.")
    if labels is None:
        notes.append("The data has no labels, so the model's own predictions stand in for them.")
    else:
        notes += labels.notes
    return Data(
        index,
        read,
        None if labels is None else labels.numbers,
        names=None if source.names is None else [source.names[position] for position in index],
        class_names=card.class_names or (labels.class_names if labels else None),
        channels_last=layout.channels_last and not source.decoded,
        channel_added=layout.add_channel,
        device=source.read(index[:1]).device,
        notes=tuple(filter(None, notes)),
        origin=source.origin,
        preprocessing=(*source.preprocessing, *_list_model_steps(model, shape)),
    )


def list_normalization_steps(model: Model) -> list[str]:
    if model.mean is None and model.std is None:
        return []
    mean, std = 0 if model.mean is None else model.mean, 1 if model.std is None else model.std
    shown = [", ".join(f"{v:.4g}" for v in torch.as_tensor(m).reshape(-1).tolist()[:8]) for m in (mean, std)]
    return ["normalization with mean ({}) and std ({})".format(*shown)]


def describe_steps(steps: Sequence[str]) -> str:
    return f"Steps before the model: {'; '.join(steps) or 'none'}."


def _list_model_steps(model: Model, shape: torch.Size) -> list[str]:
    steps, framing = list_normalization_steps(model), card_of(model).framing
    if framing and len(shape) == 4 and shape[2:] != framing.size:
        steps.append(framing.describe())
    return steps


def describe_setup(model: Model, data: Data) -> dict[str, str]:
    """How the `output` of a bound model is read, and what `preprocessing` its data gets: a sentence for each."""
    shape, steps = tuple(data.read(data.index[:1]).shape[1:]), describe_steps(data.preprocessing)
    return {
        "output": getattr(model, "bare", model).describe_output(),
        "preprocessing": f"Inputs are shaped {shape}, within {list(model.bounds)}. {steps}",
    }
