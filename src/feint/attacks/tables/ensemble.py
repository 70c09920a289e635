"""The trees of a scikit-learn classifier, as one table of nodes whose leaves add up to its scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feint.attacks.tables.space import rounded_down

_SINGLE = ("DecisionTreeClassifier", "ExtraTreeClassifier")
_FORESTS = ("RandomForestClassifier", "ExtraTreesClassifier")
_BY_BITSET, _BY_HASH = 1, 2

Categories = Mapping[int, Sequence[Any]]
"""The values that stand behind the codes of some columns."""


@dataclass(frozen=True)
class Tree:
    left: np.ndarray
    """-1 at a leaf."""
    right: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    """The greatest float64 that goes left."""
    scores: np.ndarray
    """Shaped (nodes, classes)."""
    sets: dict[int, tuple[np.ndarray, bool]] = field(default_factory=dict)
    """For each split on categories, some values and whether they are the ones that go left."""


@dataclass(frozen=True)
class Ensemble:
    trees: list[Tree]
    offset: np.ndarray
    votes: bool
    """Whether the scores are plain sums, of which the first of the highest wins."""


def ensemble_of(estimator: Any, categories: Categories) -> Ensemble | None:
    """None for any other estimator."""
    name, classes = type(estimator).__name__, len(estimator.classes_)
    each, zero = np.eye(classes), np.zeros(classes)

    def winners(tree: Any) -> np.ndarray:
        return each[tree.tree_.value[:, 0].argmax(1)]

    def shares(tree: Any) -> np.ndarray:
        return tree.tree_.value[:, 0] @ each[tree.classes_.astype(int)]

    if name in _SINGLE or name in _FORESTS:
        members = [(estimator, winners(estimator))] if name in _SINGLE else [(t, shares(t)) for t in estimator]
        trees = [replace(_tree(t, scores), sets=_sets(t.tree_, estimator, categories)) for t, scores in members]
        return Ensemble(trees, zero, True)
    if name == "BaggingClassifier" and all(map(_is_plain, estimator)):
        bagged = zip((_tree(tree, shares(tree)) for tree in estimator), estimator.estimators_features_, strict=True)
        return Ensemble([replace(tree, column=taken[tree.column.clip(0)]) for tree, taken in bagged], zero, True)
    if name == "AdaBoostClassifier" and all(map(_is_plain, estimator)):
        pairs = zip(estimator, estimator.estimator_weights_, strict=False)
        return Ensemble([_tree(tree, weight * winners(tree)) for tree, weight in pairs], zero, False)
    # With two classes, boosting scores only the second.
    scored = each[1:] if classes == 2 else each
    if name == "GradientBoostingClassifier" and estimator.init in (None, "zero"):
        trees = [
            _tree(tree, estimator.learning_rate * tree.tree_.value[:, 0] * own)
            for stage in estimator.estimators_
            for tree, own in zip(stage, scored, strict=True)
        ]
        return Ensemble(trees, estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_)))[0] @ scored, False)
    if name == "HistGradientBoostingClassifier":
        trees = [
            _histogram_tree(estimator, tree, own, categories)
            for stage in estimator._predictors
            for tree, own in zip(stage, scored, strict=True)
        ]
        return Ensemble(trees, estimator._baseline_prediction.ravel() @ scored, False)
    return None


def _is_plain(member: Any) -> bool:
    """Whether it is scikit-learn's own tree, and has no encoder of categories to itself."""
    kind = type(member)
    return kind.__name__ in _SINGLE and kind.__module__.startswith("sklearn.") and member.is_categorical_ is None


def _tree(estimator: Any, scores: np.ndarray) -> Tree:
    """These trees round their input to float32 first, so the true edge is halfway between two such numbers."""
    tree = estimator.tree_
    below = rounded_down(tree.threshold, np.float32)
    middle = (below.astype(np.float64) + np.nextafter(below, np.inf)) / 2
    edge = np.where(middle.astype(np.float32) == below, middle, np.nextafter(middle, -np.inf))
    return Tree(tree.children_left, tree.children_right, tree.feature, edge, scores)


def _sets(tree: Any, owner: Any, categories: Categories) -> dict[int, tuple[np.ndarray, bool]]:
    """The splits on categories of a tree whose input `owner` encodes."""
    if owner.is_categorical_ is None:
        return {}
    known = dict(zip(np.flatnonzero(owner.is_categorical_), owner._categorical_encoder.categories_, strict=True))
    sets = {}
    for at in np.flatnonzero(np.isin(tree.split_kind, (_BY_BITSET, _BY_HASH))).tolist():
        column, words = tree.feature[at], tree._left_cat_bitset[at]
        bits = _hashed(words[0], len(known[column])) if tree.split_kind[at] == _BY_HASH else _bits(words)
        sets[at] = _set(known[column], bits, tree.missing_go_to_left[at], categories.get(column))
    return sets


def _bits(words: np.ndarray) -> np.ndarray:
    return (words[:, None] >> np.arange(32) & 1).ravel()


def _hashed(seed: np.uint32, count: int) -> np.ndarray:
    """An extra tree sends each code left or right by the last bit of this hash, which is known as lowbias32."""
    mixed = np.arange(count, dtype=np.uint32) ^ seed
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        mixed = (mixed ^ mixed >> shift) * np.uint32(factor)
    return mixed & 1


def _set(known: Any, bits: np.ndarray, missing_left: bool, names: Sequence[Any] | None) -> tuple[np.ndarray, bool]:
    """A category that the model has not seen goes the way of missing values, so those that go the other are listed."""
    left = not missing_left
    values = [value for value, bit in zip(known, bits, strict=False) if bit == left]
    return np.array(values if names is None else [at for at, name in enumerate(names) if name in values], float), left


def _histogram_tree(estimator: Any, tree: Any, own: np.ndarray, categories: Categories) -> Tree:
    nodes, sets = tree.nodes, {}
    column, splits = nodes["feature_idx"].astype(int), nodes["is_leaf"] == 0
    if estimator.is_categorical_ is not None:
        # Its own encoder moves the categorical columns to the front.
        inner, column = column, np.argsort(~estimator.is_categorical_, kind="stable")[column]
        known = estimator._preprocessor.named_transformers_["encoder"].categories_
        for at in np.flatnonzero(splits & (nodes["is_categorical"] != 0)).tolist():
            bits = _bits(tree.raw_left_cat_bitsets[nodes["bitset_idx"][at]])
            sets[at] = _set(known[inner[at]], bits, nodes["missing_go_to_left"][at], categories.get(column[at]))
    left, right = (np.where(splits, nodes[side].astype(int), -1) for side in ("left", "right"))
    return Tree(left, right, column, nodes["num_threshold"], nodes["value"][:, None] * own, sets)
