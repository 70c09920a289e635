"""Exact answers for linear models and nearest neighbours, whose regions are polyhedra (Yang et al. 2020)."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from feint.attacks.tables.lattice import nearest_whole
from feint.attacks.tables.polyhedron import Nearest, Polyhedron
from feint.attacks.tables.question import Answer, Question
from feint.attacks.tables.simplex import Undecided
from feint.attacks.tables.space import Space

Faces = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Weights on the change of each column, what they must add up to, and how far the model's rounding may move that."""

_LEAST_ROUNDING = 1e-13
_GUARDS = 6
_MARGINS = (2, 1e2, 1e5, 1e8)
"""How far inside its region an example is put, in units of the rounding: the least that the model agrees with."""


class Linear:
    exact = True

    def __init__(self, estimator: Any, space: Space) -> None:
        weights = _dense(estimator.coef_)
        self._rounding = _rounding(np.result_type(weights, space.coarsest_dtype), weights.shape[1])
        weights, bias = weights.astype(float), np.zeros(len(weights)) + estimator.intercept_
        self.weights, self.bias = (np.r_[0 * part, part] if len(part) == 1 else part for part in (weights, bias))
        self.space, self._sizes = space, np.abs(self.weights)
        if hasattr(estimator, "dual_coef_"):
            # An SVC adds up its support vectors anew for each row, and they mostly cancel.
            self._sizes[1] = np.abs(_dense(estimator.dual_coef_)) @ np.abs(_dense(estimator.support_vectors_))

    def scores(self, points: np.ndarray) -> np.ndarray:
        return self.space.decode(points) @ self.weights.T + self.bias

    def decide(self, question: Question) -> Answer:
        scores = self.scores(question.origin)
        error = self._rounding * (self._sizes @ np.abs(self.space.decode(question.origin)) + np.abs(self.bias))

        def faces(winner: int, losers: np.ndarray) -> Faces:
            weights = self.weights[winner] - self.weights[losers]
            return weights, scores[losers] - scores[winner], error[losers] + error[winner]

        regions = [(0.0, partial(faces, *pair)) for pair in question.contests(len(scores))]
        answer = _nearest(regions, self.space, question, "hyperplanes")
        # The change is rounded too.
        return (
            answer if answer.proved >= question.radius else replace(answer, proved=answer.proved * (1 - self._rounding))
        )

    def approximate(self, question: Question, rivals: np.ndarray, count: int) -> Answer:
        return replace(self.decide(question), proved=-math.inf)


class Neighbours:
    """In Euclidean distance. With more than one neighbour there are too many regions to try them all."""

    def __init__(self, estimator: Any, space: Space) -> None:
        self.space, self.count, self.classes = space, estimator.n_neighbors, len(estimator.classes_)
        self.stored, self.labels = np.asarray(estimator._fit_X, float), np.asarray(estimator._y)
        self._lengths = np.linalg.norm(self.stored, axis=1)
        self._coarse = np.finfo(np.result_type(estimator._fit_X, space.coarsest_dtype, np.float32)).eps
        self.exact = self.count == 1

    def scores(self, points: np.ndarray) -> np.ndarray:
        """Those of one neighbour. They are equal at a tie, which scikit-learn may settle either way."""
        squares = cdist(self.space.decode(points), self.stored, "sqeuclidean")
        return -np.array([squares[:, self.labels == label].min(1) for label in range(self.classes)]).T

    def decide(self, question: Question) -> Answer:
        return _nearest(self._cells(question), self.space, question, "Voronoi cells")

    def approximate(self, question: Question, rivals: np.ndarray, count: int) -> Answer:
        row = self.space.decode(question.origin)
        squares, wanted = ((self.stored - row) ** 2).sum(1), self._wanted(question, self.labels)
        near = np.linalg.norm((self.stored - row) / self.space.unit[self.space.owner], self.space.power, axis=1)
        regions = []
        for anchor in np.flatnonzero(wanted)[near[wanted].argsort(kind="stable")[:count]]:
            inner = np.array([anchor]) if self.exact else self._around(self.stored[anchor])
            if self._wanted(question, self._votes(inner).argmax()):
                # A nearer point of the class that is wanted would only help.
                outer = np.setdiff1d(np.flatnonzero(~wanted), inner)
                pairs = np.repeat(inner, len(outer)), np.tile(outer, len(inner))
                regions.append((0.0, partial(self._faces, row, squares, *pairs)))
        return replace(_nearest(regions, self.space, question, ""), proved=-math.inf)

    def _around(self, row: np.ndarray) -> np.ndarray:
        return ((self.stored - row) ** 2).sum(1).argsort(kind="stable")[: self.count]

    def _votes(self, neighbours: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels[neighbours], minlength=self.classes)

    @staticmethod
    def _wanted(question: Question, labels: Any) -> Any:
        return labels != question.label if question.target < 0 else labels == question.target

    def _cells(self, question: Question) -> Iterator[tuple[float, Callable[[], Faces]]]:
        """For each stored point that meets the goal, where it is nearer than all that do not."""
        row, wanted = self.space.decode(question.origin), self._wanted(question, self.labels)
        squares, anchors, others = ((self.stored - row) ** 2).sum(1), np.flatnonzero(wanted), np.flatnonzero(~wanted)
        floors = np.zeros(len(anchors))
        for guard in others[squares[others].argsort()[:_GUARDS]]:
            weights, need, error = self._faces(row, squares, anchors, guard)
            floors = floors.clip(Polyhedron.of(weights, need - error, self.space, question.origin).floors(self.space))
        for at in floors.argsort(kind="stable"):
            yield floors[at], partial(self._faces, row, squares, anchors[at], others)

    def _faces(self, row: np.ndarray, squares: np.ndarray, nearer: Any, farther: Any) -> Faces:
        # scikit-learn may work a distance out from the lengths of its ends, in float64.
        ends = np.linalg.norm(row) + self._lengths[nearer] + self._lengths[farther]
        error = 2 * _rounding(np.float64, len(row)) * ends**2 + 2 * self._coarse * (squares[nearer] + squares[farther])
        return 2 * (self.stored[nearer] - self.stored[farther]), squares[nearer] - squares[farther], error


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else np.atleast_2d(matrix)


def _rounding(dtype: Any, terms: int) -> float:
    """The relative error of a sum of products."""
    return max(_LEAST_ROUNDING, (terms + 2) * float(np.finfo(dtype).eps) / 2)


def _nearest(
    regions: Iterable[tuple[float, Callable[[], Faces]]], space: Space, question: Question, method: str
) -> Answer:
    """Over regions that come in the order of their floors: distances that they are known to be beyond."""
    origin, limit = question.origin, question.radius
    answer, row = Answer([], math.inf, method), np.abs(space.decode(origin))
    whole = (space.whole & (space.scale > 0)).any()
    epsilon = max(float(np.finfo(code).eps) for code in np.unique(space.variable_dtypes))

    def solve(region: Polyhedron, need: np.ndarray) -> Nearest:
        region = replace(region, need=need)
        if whole:
            return nearest_whole(region, space, question, limit)
        floor = region.floors(space).max(initial=0) if len(need) > 1 else 0
        return Nearest(floor) if floor > limit else region.nearest(limit, question.seconds)

    for floor, faces in regions:
        if floor > limit or not question.seconds:
            answer.proved = min(answer.proved, floor)
            break
        weights, need, error = faces()
        region = Polyhedron.of(weights, need, space, origin)
        try:
            loosest = solve(region, need - error)
        except Undecided:
            loosest = Nearest(floor)
        answer.proved = min(answer.proved, max(loosest.bound, floor))
        if loosest.change is None:
            continue
        margin = (error + epsilon / 4 * (np.abs(weights) @ row)) * weights.any(1)
        margin = np.maximum(margin, epsilon * np.abs(need))
        for times in (-1, *_MARGINS) if space.whole[space.scale > 0].all() else (*_MARGINS[:2], 0, *_MARGINS[2:]):
            try:
                _, change, options = loosest if times < 0 else solve(region, need + times * margin)
            except Undecided:
                break
            if change is None:
                continue
            point = origin + change * space.unit
            point[list(options or ())] = list((options or {}).values())
            point = space.snap(point, origin)
            if (distance := float(space.distance(point, origin))) <= limit and question.meets(point):
                answer.points, limit = [point], distance
                break
        if answer.points and not question.minimal:
            return replace(answer, proved=-math.inf)
    return replace(answer, proved=answer.proved * (1 - _LEAST_ROUNDING) if answer.proved > 0 else -math.inf)
