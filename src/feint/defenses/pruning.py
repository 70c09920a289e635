"""Adversarial pruning of training data."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree
from torch import Tensor

from feint.attacks.tables.limits import UNBOUNDED, as_features, space_of
from feint.attacks.tables.space import Space
from feint.core.errors import InputError
from feint.core.threat import Threat
from feint.io.tables.table import Expected, is_frame, load_table

_MOST_PAIRS = 10_000_000
_PAIRS_AT_ONCE = 1 << 15


def prune(data: Any, threat: Threat, *, label: str | None = None) -> Any:
    """Drop the fewest training rows so that no two of different classes can be moved to one point (Yang et al. 2020).

    A nearest-neighbour model or a forest that is fitted on the rest is more robust. Rows conflict within twice the
    budget. With two classes the result is the smallest set, by matching. With more, that problem is hard: the paper
    suggests a 2-approximation, and here rows are kept greedily, those with fewest conflicts first.

    Args:
        data: `(x, y)`, or a DataFrame with a column of labels. What is kept comes back in the same form and order.
        threat: `Linf`, `L2`, `L1` or `Features`, with a budget.
        label: That column, if its name does not give it away.
    """
    if not (is_frame(data) or (isinstance(data, tuple | list) and len(data) == 2)):
        raise InputError(f"prune takes (x, y) or a DataFrame, not {data!r:.60}.")
    if not isinstance(threat, Threat) or threat.eps is None:
        raise InputError(f"prune needs a threat with a budget, such as feint.Linf(0.1), not {threat!r:.60}.")
    table = load_table(data, label, Expected())
    if table.labels is None:
        raise InputError("prune needs labels. Give (x, y), or name their column with label=.")
    space = space_of(as_features(threat, len(table.names)), table, UNBOUNDED)
    classes = np.unique(table.labels, return_inverse=True)[1]
    graph = _conflicts(space, space.encode(table.values), classes, 2 * threat.eps)
    kept = np.flatnonzero(_by_matching(graph, classes == 0) if classes.max() < 2 else _greedily(graph))
    return _taken(data, kept) if is_frame(data) else tuple(_taken(part, kept) for part in data)


def _conflicts(space: Space, points: np.ndarray, classes: np.ndarray, reach: float) -> Any:
    """The graph of the rows of different classes that are within `reach`, with each edge from the lower class."""
    # Frozen features keep rows apart, and categories are left to the exact distance.
    ranks = np.array([np.unique(column, return_inverse=True)[1] for column in points.T]).T
    spread = np.where(space.scale > 0, points / space.unit * ~space.categorical, ranks * (2 * reach + 1))
    wide, edges, count = reach * (1 + 1e-9) + 1e-12 * np.abs(spread).max(), [np.zeros((2, 0), int)], 0
    for number in range(classes.max()):
        ours, theirs = np.flatnonzero(classes == number), np.flatnonzero(classes > number)
        trees = KDTree(spread[ours]), KDTree(spread[theirs])
        if (count := count + trees[0].count_neighbors(trees[1], wide, space.power)) > _MOST_PAIRS:
            raise InputError(f"Over {_MOST_PAIRS:,} pairs of rows conflict. Give a smaller budget, or fewer rows.")
        near = trees[0].sparse_distance_matrix(trees[1], wide, space.power, output_type="ndarray")
        pairs = np.stack([ours[near["i"]], theirs[near["j"]]])
        for part in np.array_split(pairs, max(1, math.ceil(len(near) / _PAIRS_AT_ONCE)), axis=1):
            edges.append(part[:, space.distance(*points[part]) <= reach])
    first, second = np.hstack(edges)
    return sparse.csr_array((np.ones(len(first), bool), (first, second)), shape=(len(points),) * 2)


def _by_matching(graph: Any, left: np.ndarray) -> np.ndarray:
    """A largest independent set of a bipartite graph, by Kőnig's theorem."""
    count, partner = len(left), csgraph.maximum_bipartite_matching(graph, perm_type="column")
    matched, single = np.flatnonzero(partner >= 0), np.flatnonzero(left & (partner < 0))
    # From one more node, walk to the unmatched rows, across by any edge, and back by the matching.
    first, second = graph.nonzero()
    steps = np.r_[first, partner[matched], np.full(len(single), count)], np.r_[second, matched, single]
    walk = sparse.csr_array((np.ones(len(steps[0])), steps), shape=(count + 1, count + 1))
    return np.isin(np.arange(count), csgraph.breadth_first_order(walk, count, return_predecessors=False)) == left


def _greedily(graph: Any) -> np.ndarray:
    graph = (graph + graph.T).tocsr()
    degree = np.diff(graph.indptr)
    kept = np.ones(len(degree), bool)
    for row in degree.argsort(kind="stable"):
        if kept[row]:
            kept[graph.indices[graph.indptr[row] : graph.indptr[row + 1]]] = False
    return kept


def _taken(part: Any, rows: np.ndarray) -> Any:
    if hasattr(part, "iloc"):
        return part.iloc[rows]
    return part[rows] if isinstance(part, np.ndarray | Tensor) else [part[row] for row in rows]
