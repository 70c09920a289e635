"""Checking on the user's own data that a model is read and fed as it was trained, before a figure is measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.chance import MIN_DISCORDANT, is_clearly_better
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.limits import reserve_queries
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.outputs import get_declared_reading
from feint.io.card import Framing, card_of
from feint.io.models.hubs import frame_batch
from feint.io.values import chunks

_SAMPLE_COUNT = 64
_BATCH_SIZE = 16
_STAGES = ((8, 0), (16, 2), (_SAMPLE_COUNT, 0))
"""After so many samples, a model with no more than so many errors needs no trial."""
_TRIAL_COUNT = 6
_MIN_CONSTANT_COUNT = 16
_IMAGE_SIDES = (32, 64, 224)
_MOMENTS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),  # CIFAR-10
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
    ((0.0,), (1.0,)),
)
_CAFFE_MOMENTS = ((0.485, 0.458, 0.408), (1 / 255,))
_OTHER_TASKS = "Only single-label classifiers can be evaluated, since misclassification is the only criterion"


@dataclass(frozen=True)
class _Alternative:
    remedy: str
    preprocess: Callable[[Tensor], Tensor]
    """From inputs within the bounds to those of `net`."""


def check_plausibility(model: Model, data: Data, *, allow_one_class: bool = False) -> None:
    """Raise an InputError where the clean outputs show that a bound classifier is misread or wrongly preprocessed.

    With `allow_one_class`, unlabelled samples may all be of one class, provided that the model is not constant.
    An accurate model costs 8 to 16 forward passes of one sample. Those count towards `max_queries`, not `cost`.
    """
    model = getattr(model, "bare", model)
    rows = np.random.default_rng(0).choice(len(data), min(len(data), _SAMPLE_COUNT), replace=False)
    with model.borrowed(), torch.no_grad():
        if data.labels is None:
            _check_unlabelled(model, data, rows, allow_one_class)
        elif not (model.is_preprocessing_known or _is_run_export(data)):
            if model.output in ("logit", "probability"):
                _check_single_score(model, _compute_scores(model, data, rows), data.labels[rows])
            _check_preprocessing(model, data, rows)


def _is_run_export(data: Data) -> bool:
    """Whether `data` is a stored run's adversarial images, on which any other preprocessing is more accurate."""
    directory = Path(data.origin).absolute()
    return directory.name == "images" and directory.with_name("run.json").is_file()


def _compute_scores(
    model: Model, data: Data, rows: np.ndarray, preprocess: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The scores of these rows of `data`, on the CPU: NaN where the model raises."""

    def forward(x: Tensor) -> Tensor:
        reserve_queries(len(x))
        return model.as_scores(model.ask((preprocess or model.normalise)(x).to(model.dtype, copy=True)).to(x.device))

    oracle = Oracle(model, forward, _BATCH_SIZE, model.columns)
    batches = chunks(data.index[rows], data.read(data.index[:1]).numel())
    return torch.cat([oracle.scores(data.read(batch).to(model.device)).cpu() for batch in batches])


def _check_single_score(model: Model, scores: Tensor, labels: np.ndarray | None) -> None:
    """A logit has its threshold at 0 and a probability at 0.5, so the wrong reading measures another classifier."""
    if get_declared_reading(model.output_key):
        return
    values = scores[:, 1].numpy()
    is_in_unit_range = not ((values < 0) | (values > 1)).any()
    is_ambiguous = model.output == "logit" and is_in_unit_range
    if labels is not None:
        as_logit, as_probability = (values > 0) == labels, (values > 0.5) == labels
        current, other = (as_logit, as_probability) if model.output == "logit" else (as_probability, as_logit)
        is_ambiguous = is_clearly_better(other, current) or (is_ambiguous and not is_clearly_better(current, other))
    if is_ambiguous:
        path = "" if model.output_key is None else f"{model.output_key}."
        raise InputError(
            f"The model gives one score, from {np.nanmin(values):.3g} to {np.nanmax(values):.3g} on the data, which "
            f"could be a logit or a probability.\nSay which: output_key='{path}logit' for a threshold at 0, or "
            f"output_key='{path}probability' for one at 0.5. {_OTHER_TASKS}."
        )


def _check_unlabelled(model: Model, data: Data, rows: np.ndarray, allow_one_class: bool) -> None:
    """With no labels, the predictions stand in for them, which means something only if they are a classifier's."""
    scores = _compute_scores(model, data, rows[: _STAGES[0][0]])
    scores = scores[scores.amax(1).isfinite()]
    if not len(scores):
        return
    if model.output in ("logit", "probability"):
        _check_single_score(model, scores, None)
    elif _are_independent_probabilities(model, scores, data):
        raise InputError(
            "The data has no labels, and the model's outputs lie in [0, 1] without summing to 1, as those of a "
            f"multi-label model do.\n{_OTHER_TASKS}. If this is one, give labels."
        )
    predicted = int(scores[0].argmax())
    if (scores.argmax(1) != predicted).any():
        return
    samples = {hash(x.float().numpy().tobytes()) for row in rows for x in data.read(data.index[row : row + 1])}
    has_one_score, has_few_samples = model.output in ("logit", "probability"), len(samples) < _MIN_CONSTANT_COUNT
    # A few samples may well be of one class. But a single score that never crosses its threshold is a regressor's.
    if has_few_samples and not has_one_score:
        return
    noise_scale = 1 if has_one_score else 100
    if (has_few_samples or allow_one_class) and (_score_noise(model, data, noise_scale).argmax(1) != predicted).any():
        return
    for batch in np.array_split(np.arange(len(data)), -(-len(data) // _SAMPLE_COUNT)):
        scores = _compute_scores(model, data, batch)
        if ((scores.argmax(1) != predicted) & scores.amax(1).isfinite()).any():
            return
    raise InputError(
        f"The data has no labels, and the model predicts class {predicted} for every sample, so its robustness "
        f"would mean nothing.\n{_OTHER_TASKS}. If this is one, give labels, "
        f"and check bounds={model.bounds}, mean and std."
    )


def _are_independent_probabilities(model: Model, scores: Tensor, data: Data) -> bool:
    """Logits may lie in [0, 1] on the data too, but they leave it for inputs far outside the bounds."""

    def is_in_unit_range(values: Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    if model.output != "scores" or not is_in_unit_range(scores) or ((scores.sum(1) - 1).abs() < 0.02).all():
        return False
    return is_in_unit_range(_score_noise(model, data, 100))


def _score_noise(model: Model, data: Data, scale: float = 1) -> Tensor:
    """The scores of random inputs, from dark to bright, that span `scale` times the bounds."""
    low, high = model.bounds

    def make_noise(x: Tensor) -> Tensor:
        exponents = torch.logspace(-1, 1, len(x)).to(x).view(-1, *(1,) * (x.ndim - 1))
        return model.normalise((low + high) / 2 + (torch.rand_like(x) ** exponents - 0.5) * (high - low) * scale)

    return _compute_scores(model, data, np.zeros(_BATCH_SIZE, int), make_noise)


def _check_preprocessing(model: Model, data: Data, rows: np.ndarray) -> None:
    """Refuse only if an alternative is accurate, and clearly better than both the model and a constant prediction."""
    assert data.labels is not None
    labels = data.labels

    def test_rows(rows: np.ndarray, alternative: _Alternative | None = None) -> np.ndarray:
        scores = _compute_scores(model, data, rows, alternative.preprocess if alternative else None)
        return (scores.argmax(1).numpy() == labels[rows]) & scores.amax(1).isfinite().numpy()

    # mean=0 with std=1 declares that the model needs no preprocessing.
    is_declared = _is_constant(model.mean, 0) and _is_constant(model.std, 1)
    if is_declared or len(rows) < MIN_DISCORDANT:
        return
    is_correct = np.zeros(0, bool)
    for row_count, tolerated_error_count in _STAGES:
        if len(is_correct) < len(rows):
            is_correct = np.concatenate([is_correct, test_rows(rows[len(is_correct) : row_count])])
        if (~is_correct).sum() <= tolerated_error_count:
            return
    if not is_clearly_better(np.ones_like(is_correct), is_correct):
        return
    majority_share = np.unique(labels[rows], return_counts=True)[1].max() / len(rows)
    best_accuracy, best_remedy = max(0.5, majority_share + 0.15), None
    for alternative in _list_alternatives(model, data.read(data.index[:1]).shape, is_correct.mean() < 0.5):
        if test_rows(rows[~is_correct][:_TRIAL_COUNT], alternative).mean() < 0.5:
            continue
        is_correct_then = test_rows(rows, alternative)
        if is_correct_then.mean() > best_accuracy and is_clearly_better(is_correct_then, is_correct):
            best_accuracy, best_remedy = is_correct_then.mean(), alternative.remedy
    if best_remedy is not None:
        raise InputError(
            f"The model is right on {is_correct.mean():.0%} of {len(rows)} clean samples, and on {best_accuracy:.0%} "
            f"with other preprocessing, so it was probably trained with that.\nGive {best_remedy}. "
            "To evaluate it as it is, normalize inside the model if at all, and give mean=0 and std=1."
        )


def _is_constant(values: object, constant: float) -> bool:
    return values is not None and bool((torch.as_tensor(values) == constant).all())


def _list_alternatives(model: Model, shape: torch.Size, includes_sizes: bool) -> Iterator[_Alternative]:
    low, high = model.bounds
    is_image = len(shape) == 4
    is_rgb = is_image and shape[1] == 3

    def make_normalization(mean: tuple[float, ...], std: tuple[float, ...]) -> _Alternative:
        means, stds = [round(low + m * (high - low), 6) for m in mean], [round(s * (high - low), 8) for s in std]
        return _Alternative(f"mean={means} and std={stds}", Model(model.net, mean=means, std=stds).normalise)

    def reverse_channels(alternative: _Alternative) -> _Alternative:
        remedy = f"the model as lambda x: net(x.flip(1)), for channels in BGR order{alternative.remedy and ', with '}"
        return _Alternative(remedy + alternative.remedy, lambda x: alternative.preprocess(x).flip(1))

    def resize_images(side: int, x: Tensor) -> Tensor:
        return frame_batch(Framing((side, side), side, "bilinear"), model.normalise(x))

    yield from (make_normalization(mean, std) for mean, std in _MOMENTS if is_rgb or len(mean) == 1)
    if is_rgb:
        yield reverse_channels(_Alternative("", model.normalise))
        yield from (reverse_channels(make_normalization(*moments)) for moments in (_MOMENTS[0], _CAFFE_MOMENTS))
    # Larger images cost the most, and the wrong size costs much accuracy, so these are tried only then.
    if is_image and includes_sizes and card_of(model).framing is None:
        for side in (side for side in _IMAGE_SIDES if shape[2:] != (side, side)):
            yield _Alternative(f"resize={side} or --resize {side}", partial(resize_images, side))
