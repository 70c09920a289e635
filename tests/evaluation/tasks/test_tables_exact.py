"""Exact distances against brute force, which knows nothing of the solvers and only asks `predict`."""

import itertools
from functools import cache

import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from sklearn import ensemble, linear_model, neighbors, svm, tree
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale

import feint
from feint.attacks import RegionApprox, RegionExact
from feint.attacks.tables import simplex
from feint.evaluation.tasks.tables import task

BALLS = {feint.Linf: np.inf, feint.L2: 2, feint.L1: 1}
TREES = {
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(6, max_depth=3, random_state=0),
    "pure forest": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "extra": lambda: ensemble.ExtraTreesClassifier(5, max_depth=3, random_state=0),
    "boosted": lambda: ensemble.GradientBoostingClassifier(n_estimators=5, max_depth=2, learning_rate=0.6),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(
        max_iter=5, max_depth=2, learning_rate=0.5, min_samples_leaf=4
    ),
    "bagged": lambda: ensemble.BaggingClassifier(TREES["tree"](), 4, max_features=2, random_state=0),
    "ada": lambda: ensemble.AdaBoostClassifier(tree.DecisionTreeClassifier(max_depth=2), n_estimators=6),
}


def blobs(classes, columns=3, count=60):
    x, y = make_blobs(count + 6, columns, centers=classes, cluster_std=2.5, center_box=(-4, 4), random_state=classes)
    return x[6:], y[6:], x[:6]


def thresholds(model, column):
    if hasattr(model, "_predictors"):
        nodes = np.concatenate([one.nodes for stage in model._predictors for one in stage])
        return nodes["num_threshold"][(nodes["feature_idx"] == column) & (nodes["is_leaf"] == 0)]
    trees = [one.tree_ for one in np.array(getattr(model, "estimators_", [model]), object).flat]
    taken = getattr(model, "estimators_features_", [np.arange(3)] * len(trees))
    pairs = zip(trees, taken, strict=True)
    return np.concatenate([one.threshold[np.isin(one.feature, np.flatnonzero(own == column))] for one, own in pairs])


def nearest(points, answers, x, label, target, power):
    wanted = answers != label if target is None else answers == target
    return np.linalg.norm(points[wanted] - x, power, axis=1).min(initial=np.inf)


@cache
def fitted(name, classes):
    """The model, some rows, and a point on each side of every threshold with the model's answer there."""
    x, y, rows = blobs(classes)
    model = TREES[name]().fit(x, y)
    edges = [np.unique(thresholds(model, column)) for column in range(3)]
    grids = [
        np.array(
            list(
                itertools.product(*(np.r_[own, edge - 1e-6, edge + 1e-6] for own, edge in zip(row, edges, strict=True)))
            )
        )
        for row in rows[:3]
    ]
    return model, rows[:3], [(grid, model.predict(grid)) for grid in grids]


def assert_exact(model, rows, threat, truth, target=None, tolerance=1e-5):
    """With no budget, and with budgets just beside the truth."""
    labels = model.predict(rows)
    result = feint.evaluate(model, (rows, labels), threat(None), target=target)
    attacked = labels != target
    assert result.rows.distance[attacked] == pytest.approx(truth[attacked], abs=tolerance)
    assert result.rows.proved[attacked] == pytest.approx(truth[attacked], abs=tolerance)
    found = attacked & np.isfinite(truth)
    answers = model.predict(result.adversarial)
    assert (answers != labels if target is None else answers == target)[found].all()
    if found.any():
        middle = np.sort(truth[found])[found.sum() // 2]
        for eps in (middle - 2 * tolerance, middle + 2 * tolerance):
            status = feint.evaluate(model, (rows, labels), threat(eps), target=target).status
            assert (status == np.where(truth <= eps, "broken", "certified"))[attacked].all()


@pytest.mark.parametrize(("classes", "target"), [(2, None), (3, None), (3, 1)])
@pytest.mark.parametrize("name", TREES)
def test_trees(name, classes, target):
    model, rows, grids = fitted(name, classes)
    for ball, power in BALLS.items() if "forest" in name else [list(BALLS.items())[classes - 2 + bool(target)]]:
        cases = zip(grids, rows, model.predict(rows), strict=True)
        truth = np.array([nearest(*grid, row, label, target, power) for grid, row, label in cases])
        assert_exact(model, rows, ball, truth, target)


def test_the_public_solver_gives_the_same(monkeypatch):
    model, rows, _ = fitted("forest", 3)
    usual = feint.evaluate(model, rows, feint.L1()).rows
    monkeypatch.setattr(simplex, "_bindings", lambda: None)
    assert feint.evaluate(model, rows, feint.L1()).rows.proved == pytest.approx(usual.proved)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_threshold_is_where_the_cast_to_float32_puts_it(dtype):
    model = tree.DecisionTreeClassifier().fit([[1000.1], [1000.4]], [0, 1])
    x = np.array([[1000.0], [1001.0]], dtype)
    result = feint.evaluate(model, (x, [0, 1]), feint.Linf())
    assert result.adversarial.dtype == dtype and model.predict(result.adversarial).tolist() == [1, 0]
    for row, sign in ((0, 1), (1, -1)):
        proved = result.rows.proved[row]
        inside = (x[row].astype(float) + sign * proved).astype(dtype)
        inside = inside if abs(float(inside[0]) - float(x[row, 0])) <= proved else np.nextafter(inside, x[row])
        assert model.predict([inside]) == row
        edge = np.nextafter(proved, 2)
        assert feint.evaluate(model, (x, [0, 1]), feint.Linf(proved)).status[row] == "certified"
        assert feint.evaluate(model, (x, [0, 1]), feint.Linf(edge)).status[row] == "broken"


@pytest.mark.parametrize("name", ["tree", "forest", "histogram"])
def test_a_model_that_was_fitted_on_missing_values(name):
    x = np.r_[np.arange(20.0), np.full(20, np.nan)][:, None]
    model = TREES[name]().fit(x, np.r_[np.arange(20) > 14, np.full(20, 2)])
    grid = np.linspace(-30, 30, 60_001)[:, None]
    truth = np.array([nearest(grid, model.predict(grid), row, 0, None, 1) for row in x[:2]])
    assert_exact(model, x[:2], feint.Linf, truth, tolerance=2e-3)


def test_ties_that_rounding_settles_against_the_attack_are_each_asked_about_once():
    x, y = load_breast_cancer(return_X_y=True)
    train, test, labels, _ = train_test_split(minmax_scale(x).clip(0, 1), y, random_state=0)
    model = ensemble.RandomForestClassifier(100, max_depth=8, random_state=0).fit(train, labels)
    rows = feint.evaluate(model, test[[53, 76]], feint.Linf()).rows
    assert rows.proved == pytest.approx(rows.distance) and (rows.forward > 5).all() and (rows.forward < 50).all()


def test_a_tie_between_neighbours_does_not_cost_the_other_rows_their_proofs():
    x = np.array(list(itertools.product(range(0, 16, 2), repeat=2)), float)
    model = neighbors.KNeighborsClassifier(1, leaf_size=1).fit(x, x.sum(1) // 2 % 2)
    result = feint.evaluate(model, np.r_[x[:20] + 1, x[:20]], feint.L2(0.5))
    assert result.status.tolist() == ["broken"] * 20 + ["certified"] * 20


def test_a_model_that_departs_from_its_regions_gets_no_proof(monkeypatch):
    model, rows, _ = fitted("forest", 2)
    usual = type(model).predict
    monkeypatch.setattr(type(model), "predict", lambda self, x: usual(self, x) ^ ~(x[:, None] == rows).all(2).any(1))
    with pytest.raises(feint.InputError, match="RegionExact is for"):
        feint.attack(model, rows, feint.Linf(0.1), RegionExact())


def to_polyhedron(x, matrix, ends, power, bounds=(None, None)):
    """The distance to `matrix @ point <= ends`."""
    count, each = len(x), np.eye(len(x))
    if power == 2:
        rule = {"type": "ineq", "fun": lambda z: ends - matrix @ z, "jac": lambda z: -matrix}
        found = minimize(
            lambda z: ((z - x) ** 2).sum(),
            x,
            jac=lambda z: 2 * (z - x),
            constraints=rule,
            bounds=[bounds] * count,
            tol=1e-12,
        )
        return found.fun**0.5 if (matrix @ found.x <= ends + 1e-7).all() else np.inf
    size = each if power == 1 else np.ones((count, 1))
    rows = np.block([[matrix, np.zeros((len(matrix), size.shape[1]))], [each, -size], [-each, -size]])
    cost = np.r_[np.zeros(count), np.ones(size.shape[1])]
    found = linprog(cost, rows, np.r_[ends, x, -x], bounds=[bounds] * count + [(0, None)] * size.shape[1])
    return found.fun if found.status == 0 else np.inf


@pytest.mark.parametrize(
    "model",
    [linear_model.LogisticRegression(), linear_model.RidgeClassifier(), svm.LinearSVC(), svm.SVC(kernel="linear")],
    ids=lambda model: type(model).__name__,
)
def test_a_binary_linear_model_has_the_closed_form(model):
    x, y, rows = blobs(2)
    model.fit(x, y)
    for ball, dual in ((feint.Linf, 1), (feint.L2, 2), (feint.L1, np.inf)):
        truth = np.abs(model.decision_function(rows)) / np.linalg.norm(model.coef_.ravel(), dual)
        assert_exact(model, rows, ball, truth, tolerance=1e-9)


@pytest.mark.parametrize("target", [None, 2])
@pytest.mark.parametrize("ball", BALLS)
def test_a_linear_model_of_many_classes_within_bounds(ball, target):
    x, y, rows = blobs(4)
    model, rows = linear_model.LogisticRegression().fit(x, y), rows.clip(-3, 3)
    w, b = model.coef_, model.intercept_
    truth = [
        min(
            to_polyhedron(row, w - w[c], b[c] - b, BALLS[ball], (-3, 3))
            for c in range(4)
            if c != own and target in (None, c)
        )
        if own != target
        else 0
        for row, own in zip(rows, model.predict(rows), strict=True)
    ]
    assert_exact(model, rows, lambda eps: feint.Features(eps, ball.norm, bounds=(-3, 3)), np.array(truth), target)


@pytest.mark.parametrize("target", [None, 2])
@pytest.mark.parametrize("ball", BALLS)
def test_one_neighbour(ball, target):
    x, y, rows = blobs(3, count=15)
    model, squares, rows = neighbors.KNeighborsClassifier(1).fit(x, y), (x**2).sum(1), rows[:3]
    truth = [
        min(
            to_polyhedron(row, 2 * (x - x[j]), squares - squares[j], BALLS[ball])
            for j in np.flatnonzero(y != own if target is None else y == target)
        )
        for row, own in zip(rows, model.predict(rows), strict=True)
    ]
    assert_exact(model, rows, ball, np.array(truth), target)


MIXED = {
    "forest": TREES["forest"],
    "histogram": lambda: TREES["histogram"]().set_params(categorical_features=[2]),
    "sets": lambda: TREES["forest"]().set_params(categorical_features=[2], max_features=None),
    "hashed": lambda: TREES["extra"]().set_params(categorical_features=[2], max_features=None),
    "linear": linear_model.LogisticRegression,
    "neighbour": lambda: neighbors.KNeighborsClassifier(1),
}


@pytest.mark.parametrize(
    ("name", "ball"),
    [
        *itertools.product(["forest", "linear"], BALLS),
        *zip(["histogram", "sets", "hashed", "neighbour"], itertools.cycle([feint.L1, feint.Linf, feint.L2])),
    ],
)
def test_integer_categorical_one_hot_and_frozen_columns(name, ball):
    random = np.random.default_rng(1)
    x = np.c_[random.integers(0, 7, (80, 2)), random.integers(0, 5, 80), np.eye(3)[random.integers(0, 3, 80)]]
    x = np.c_[x, random.normal(size=80)]
    y = (x[:, 0] - x[:, 1] + 3 * (x[:, 2] % 2) + 3 * x[:, 4] + x[:, 6] > 2).astype(int)
    jitter = random.normal(0, 0.05, x.shape) * (name == "neighbour")
    model = MIXED[name]().fit(x + jitter, y)
    scale = np.array([2, 3, 1.25, 0.9])
    limits = {
        "scale": {0: 2, 1: 3, 2: 1.25, 3: 0.9},
        "bounds": {0: (0, 6), 1: (0, 6)},
        "integer": [0, 1],
        "categorical": [2, [3, 4, 5]],
        "frozen": [6],
    }
    grid = np.array(list(itertools.product(range(7), range(7), range(5), range(3))))
    rows, truth = x[[np.flatnonzero(x[:, 2] == code)[0] for code in range(5)]], []
    for row, label in zip(rows, model.predict(rows), strict=True):
        answers = model.predict(np.c_[grid[:, :3], np.eye(3)[grid[:, 3]], np.full(len(grid), row[6])])
        change = np.c_[grid[:, :2] - row[:2], grid[:, 2] != row[2], grid[:, 3] != row[3:6].argmax()] / scale
        truth.append(nearest(change, answers, 0, label, None, BALLS[ball]))
    assert_exact(model, rows, lambda eps: feint.Features(eps, ball.norm, **limits), np.array(truth))


@pytest.mark.parametrize("ball", BALLS)
def test_a_linear_model_on_integers_and_real_numbers_together(ball):
    x, y, rows = blobs(2)
    model, rows[:, 0] = linear_model.LogisticRegression().fit(x, y), rows[:, 0].round()
    w, steps, power = model.coef_[0], np.arange(-30, 31), BALLS[ball]
    dual = np.linalg.norm(w[1:], {1: np.inf, 2: 2, np.inf: 1}[power])
    left = (np.abs(model.decision_function(rows))[:, None] - abs(w[0]) * steps).clip(0) / dual
    truth = np.linalg.norm(np.stack(np.broadcast_arrays(left, steps)), power, axis=0).min(1)
    assert_exact(model, rows, lambda eps: feint.Features(eps, ball.norm, integer=[0]), truth)


@pytest.mark.parametrize("name", ["forest", "neighbour"])
def test_the_approximate_attack_is_near_the_exact_one_and_never_below(name):
    x, y, _ = blobs(2)
    model = MIXED[name]().fit(x[:40], y[:40])
    exact, rough = (feint.attack(model, x[30:], feint.L2(), way()).rows.distance for way in (RegionExact, RegionApprox))
    assert (rough >= exact - 1e-8).all() and np.median(rough / exact) < 1.3


def test_the_approximate_attack_takes_more_neighbours():
    x, y, rows = blobs(2)
    model = neighbors.KNeighborsClassifier(3).fit(x, y)
    result = feint.attack(model, rows, feint.L2(), RegionApprox(10))
    assert (model.predict(result.adversarial) != model.predict(rows)).all() and result.rows.proved.max() < 0
    with pytest.raises(feint.InputError, match="1-NN"):
        feint.attack(model, rows, feint.L2(), RegionExact())


def test_what_time_does_not_decide_is_unbroken_and_still_bracketed(monkeypatch):
    x, y, _ = blobs(2, 8, 200)
    model = ensemble.ExtraTreesClassifier(15, max_depth=4, random_state=0).fit(x, y)
    truth = feint.evaluate(model, x[:4], feint.L1()).rows.distance
    rushed = feint.attack(model, x[:4], feint.L1(), RegionExact(1e-9))
    assert (rushed.rows.proved < truth).all() and (rushed.rows.distance >= truth - 1e-9).all()
    result = feint.attack(model, x[:4], feint.L1(0.99 * truth.min()), RegionExact(1e-9))
    assert "unbroken" in result.status and "undecided" in str(result)
    monkeypatch.setitem(task.SECONDS, "quick", 1e-9)
    curve = feint.evaluate(model, x[:4], [feint.L1(0.99 * truth.min()), feint.L1(100)], effort="quick")
    assert "unbroken" not in curve.status and "undecided" in str(curve)
