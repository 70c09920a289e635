"""Estimators from skops files.

skops does not trust trees, since scikit-learn follows their indices unchecked. So those are checked here.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from feint.core.errors import InputError
from feint.io.extras import fetching, require
from feint.io.source import refuse_oversize

_CHECKED = (
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
)
_REBUILT = ("sklearn.neighbors._kd_tree.KDTree", "sklearn.neighbors._ball_tree.BallTree")
_HARMLESS = (
    "functools.partial",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
)


def load_skops(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path of the model.")
    skops = require("skops.io", "tables")
    with fetching(str(path), "Save it again with skops.io.dump."):
        with ZipFile(path) as archive:
            refuse_oversize(sum(member.file_size for member in archive.infolist()), str(path))
        trusted = [*_CHECKED, *_REBUILT, *_HARMLESS]
        try:
            estimator = skops.load(path, trusted=trusted)
        except skops.exceptions.UntrustedTypesFoundException:
            unknown = [name for name in skops.get_untrusted_types(file=path) if name not in trusted]
            raise InputError(
                f"{path} holds {', '.join(unknown[:3])}, which could run code.\n"
                "If you trust it, load it in a Python file and give that as file.py:name."
            ) from None
        _vet(estimator)
    return estimator


def parts(root: Any) -> Iterator[Any]:
    """The objects of scikit-learn that can be reached from `root`."""
    stack, seen = [root], set()
    while stack:
        if id(item := stack.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            stack += item.values()
        elif isinstance(item, list | tuple | set) or (isinstance(item, np.ndarray) and item.dtype == object):
            stack += list(item.flat if isinstance(item, np.ndarray) else item)
        elif item is root or type(item).__module__.startswith("sklearn.") or hasattr(item, "fit"):
            yield item
            stack += getattr(item, "__dict__", {}).values()


def tree_arrays(estimator: Any) -> list[np.ndarray]:
    """What its trees hold, which no attribute shows."""
    arrays = []
    for part in parts(estimator):
        if _name(part) == _CHECKED[0]:
            arrays += [part.children_left, part.feature, part.threshold, part.value]
        elif _name(part) == _CHECKED[1]:
            arrays += [part.nodes[name] for name in ("left", "feature_idx", "num_threshold", "value")]
    return arrays


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _vet(estimator: Any) -> None:
    """Each tree must belong to an estimator, and fit the width of the inputs that this one checks for."""
    found, vetted = list(parts(estimator)), set()
    for part in found:
        state = getattr(part, "__dict__", {})
        if _name(tree := state.get("tree_")) == _CHECKED[0]:
            _vet_tree(tree, part.n_features_in_)
            vetted.add(id(tree))
        if _name(tree := state.get("_tree")) in _REBUILT:
            settings = {"metric": part.effective_metric_, **part.effective_metric_params_}
            kind: Any = type(tree)
            part._tree = kind(part._fit_X, part.leaf_size, **settings)
            _require(len(part._y) == len(part._fit_X) if "_y" in state else True)
            vetted.add(id(tree))
        for stage in state.get("_predictors", ()):
            for tree in stage:
                _vet_histogram_tree(tree, part)
                vetted.add(id(tree))
    _require(all(id(part) in vetted for part in found if _name(part) in _CHECKED + _REBUILT))
    for part in found:
        # These hand their inputs to their trees unchecked.
        if _name(part).startswith(("sklearn.ensemble._forest", "sklearn.ensemble._gb")) and hasattr(
            part, "estimators_"
        ):
            trees = np.array(part.estimators_, object)
            _require(all(tree.n_features_in_ == part.n_features_in_ for tree in trees.flat))
            if trees.ndim == 2:
                _require(part._raw_predict_init(np.zeros((1, part.n_features_in_))).shape == (1, trees.shape[1]))


def _vet_tree(tree: Any, width: int) -> None:
    _require(0 < tree.node_count == tree.capacity and tree.n_outputs >= 1 and tree.max_n_classes >= 1)
    _vet_nodes(tree.children_left == -1, tree.children_left, tree.children_right, tree.feature, width)


def _vet_histogram_tree(tree: Any, owner: Any) -> None:
    nodes, width = tree.nodes, owner.n_features_in_
    _vet_nodes(nodes["is_leaf"] != 0, nodes["left"], nodes["right"], nodes["feature_idx"], width)
    sets = nodes[(nodes["is_leaf"] == 0) & (nodes["is_categorical"] != 0)]
    if len(sets):
        bitsets = tree.raw_left_cat_bitsets
        _require(bitsets.shape[1:] == (8,) and bool((sets["bitset_idx"] < len(bitsets)).all()))
        _require(bool(np.asarray(owner._bin_mapper.is_categorical_)[sets["feature_idx"]].all()))
    if owner._preprocessor is not None:
        _require(max(span.stop for span in owner._preprocessor.output_indices_.values()) == width)


def _vet_nodes(leaf: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, width: int) -> None:
    """Every node but the root has one parent, which comes before it."""
    splits = np.flatnonzero(~leaf)
    children = np.stack([left[splits], right[splits]]).astype(np.int64)
    _require(len(leaf) > 0 and np.array_equal(np.sort(children, None), np.arange(1, len(leaf))))
    _require(bool((children > splits).all() and ((feature[splits] >= 0) & (feature[splits] < width)).all()))


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its trees are damaged")
