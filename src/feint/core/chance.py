"""Noticing that a model and its labels do not belong together, and guessing why."""

import math
from collections import Counter

import numpy as np

_LEAST_SAMPLES = 5
MIN_DISCORDANT = 10
"""The fewest samples on which two classifiers must differ for `is_clearly_better` to hold."""


def is_clearly_better(is_correct: np.ndarray, baseline_is_correct: np.ndarray) -> bool:
    """Whether accuracy on the same samples is 20 points above the baseline's, with p < 0.001 in a sign test."""
    wins, losses = int((is_correct & ~baseline_is_correct).sum()), int((~is_correct & baseline_is_correct).sum())
    p_value = sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses)
    return wins - losses >= 0.2 * len(is_correct) and p_value < 0.001


def mismatch(labels: np.ndarray, predictions: np.ndarray, classes: int) -> str | None:
    """A warning if the clean answers look like a mistake in the set-up, which would void every figure."""
    answered = predictions >= 0
    labels, predictions = labels[answered], predictions[answered]
    if len(labels) < _LEAST_SAMPLES:
        return None
    accuracy, chance = (labels == predictions).mean(), 1 / classes
    near_chance = accuracy <= max(min(2 * chance, chance + 0.1), 0.02)
    shifted, shift = _shifted(labels, predictions, accuracy)
    reordered, order = _reordered(labels, predictions, accuracy)
    # A shift is one order among many, and the likeliest unless another explains much more.
    cause = order if reordered > shifted + 0.1 else shift
    if not near_chance and cause is None:
        return None
    if cause is None and (predictions == predictions[0]).all():
        cause = (
            f"The model answers class {predictions[0]} for every sample: "
            "its weights, or the normalisation that it expects (mean and std), may be missing."
        )
    cause = cause or (
        "Likely causes: missing normalisation (mean and std), missing weights, "
        "labels counted from 1, or class folders in another order than in training."
    )
    level = f", where chance gives {chance:.1%}" if near_chance else ""
    return (
        f"The model is right on {accuracy:.1%} of the clean samples{level}, "
        f"so these figures say little about its robustness. {cause}"
    )


def _shifted(labels: np.ndarray, predictions: np.ndarray, accuracy: float) -> tuple[float, str | None]:
    for shift, counter, remedy in ((-1, "labels seem", "1 less"), (1, "model seems", "1 more")):
        share = (predictions == labels + shift).mean()
        if share > max(0.5, 2 * accuracy):
            effect = f"with each label {remedy}, it is right on {share:.1%}"
            return share, f"The {counter} to count from 1: {effect}."
    return 0, None


def _reordered(labels: np.ndarray, predictions: np.ndarray, accuracy: float) -> tuple[float, str | None]:
    """Pair each label with an answer of its own, commonest first, and see how much that explains."""
    pairs: dict[int, int] = {}
    taken, matched = set(), 0
    for (label, answer), count in Counter(zip(labels.tolist(), predictions.tolist(), strict=True)).most_common():
        # A pair seen once or twice is no evidence: with few samples, any answers can be paired up.
        if count > 2 and label not in pairs and answer not in taken:
            pairs[label] = answer
            taken.add(answer)
            matched += count
    share = matched / len(labels)
    if len(pairs) < 2 or share < max(0.7, accuracy + 0.25):
        return 0, None
    label, answer = next(pair for pair in pairs.items() if pair[0] != pair[1])
    return share, (
        f"The classes seem to be in another order than in training, as happens with class folders: "
        f"label {label} is the model's class {answer}, and with all renumbered it is right on {share:.1%}."
    )
