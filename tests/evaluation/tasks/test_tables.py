"""Tables as people have them, and the models that have no exact method."""

import itertools
import json

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import feint
from feint import Features, InputError
from feint.attacks import PGD, FeatureSearch, RegionExact, Square
from feint.cli import main
from feint.core.threats.entries import as_entry, from_entry
from feint.io import load_model

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 70, 150),
        "pay": RANDOM.normal(3000, 800, 150).round(2),
        "debt": RANDOM.normal(size=150),
    }
)
RISK = (FRAME.age - 44) / 15 + (FRAME.pay - 3000) / 800 - FRAME.debt
LABELS = pd.Series(np.where(RISK > 0, "good", "bad"), name="outcome")
X, Y = FRAME.to_numpy(), (RISK > 0).to_numpy().astype(int)
FOREST = RandomForestClassifier(7, max_depth=4, random_state=0).fit(FRAME, LABELS)
SOME = FRAME.iloc[100:124], LABELS.iloc[100:124]
THREAT = feint.Linf(0.4)


@pytest.fixture(scope="module")
def usual():
    return feint.evaluate(FOREST, SOME, THREAT)


def test_a_frame_with_named_classes_is_decided_and_comes_back_as_a_frame(usual):
    assert 0 < usual.certified_accuracy == usual.robust_accuracy < usual.clean_accuracy
    assert usual.adversarial.index.equals(SOME[0].index) and (usual.adversarial - SOME[0]).abs().max().max() <= 0.4
    assert (FOREST.predict(usual.adversarial) == SOME[1]).mean() == usual.robust_accuracy
    assert "is exact" in str(usual) and "any value" in str(usual)
    assert all(" from " in change for change in usual.rows.change[usual.status == "broken"])


def test_other_forms_of_the_same_data_give_the_same(usual):
    whole = SOME[0].assign(outcome=SOME[1], id=range(24))
    for data in (whole, whole[["debt", "outcome", "pay", "age"]], (SOME[0].to_numpy(), SOME[1].tolist())):
        assert (feint.certify(FOREST, data, THREAT).status == usual.status).all()
    plain = RandomForestClassifier(7, max_depth=4, random_state=0).fit(X, 10 * Y - 3)
    result = feint.evaluate(plain, (X[100:124], 10 * Y[100:124, None] - 3.0), THREAT)
    assert (result.status == usual.status).all() and result.adversarial.shape == (24, 3)
    samples = TensorDataset(torch.tensor(X[100:124]), torch.tensor(Y[100:124]))
    for data in (samples, DataLoader(samples, 5)):
        assert (feint.evaluate(clone(plain).fit(X, Y), data, THREAT).status == usual.status).all()
    aimed = feint.evaluate(plain, (torch.tensor(X[:9]), 10 * Y[:9] - 3), feint.L2(), target=7)
    assert (plain.predict(aimed.adversarial.numpy()) == 7).all()


def test_a_curve_agrees_with_the_smallest_distances():
    distances = feint.evaluate(FOREST, SOME, Features(scale="std")).rows.distance
    curve = feint.evaluate(FOREST, SOME, [Features(eps, scale="std") for eps in (0.1, 0.3, 0.8)])
    for point in curve.curve:
        assert point.accuracy == curve.certified_at(point.eps) == (distances > point.eps).mean()


def test_features_are_unbounded_unless_bounds_are_given():
    model = LogisticRegression().fit([[0.0], [1.0]], [0, 1])
    model.coef_[:], model.intercept_[:] = 1, -1.2
    assert feint.evaluate(model, np.array([[0.9]]), THREAT).status[0] == "broken"
    assert feint.evaluate(model, np.array([[0.9]]), THREAT, bounds=(0, 1)).status[0] == "certified"
    assert feint.evaluate(model, np.array([[0.9], [-1]]), THREAT).status[0] == "broken"
    assert feint.evaluate(model, np.array([[0.9]]), THREAT, bounds=(0, 2)).status[0] == "broken"
    with pytest.raises(InputError, match="8/255"):
        feint.evaluate(model, np.array([[0.9]]), feint.Linf(8), bounds=(0, 1))
    for wider in (DecisionTreeClassifier(), KNeighborsClassifier(1)):
        assert feint.evaluate(wider.fit([[0.4], [2]], [0, 1]), np.array([[0.9]]), THREAT).status[0] == "broken"


def test_the_command_stores_checks_and_reports_a_run(usual, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    skops.io.dump(FOREST, "forest.skops")
    SOME[0].assign(**{"outcome": SOME[1], "<b>": "=SUM(A1)"}).to_csv("data.csv")
    assert not main(["evaluate", "forest.skops", "data.csv", "--eps", "0.4", "--json", "--out", "run"])
    assert json.loads(capfd.readouterr().out)["certified_accuracy"] == usual.robust_accuracy
    written = pd.read_csv("run/adversarial/examples.csv")
    assert (FOREST.predict(written[FRAME.columns]) == written.outcome).mean() == usual.robust_accuracy
    assert written["<b>"][0] == "'=SUM(A1)" and feint.check("run").passed
    page = (tmp_path / "run/report.html").read_text()
    assert "<td>debt</td>" in page and "column: &lt;b&gt;" in page
    assert np.array_equal(feint.load("run").adversarial, usual.adversarial)
    assert not main(["evaluate", "forest.skops", "data.csv", "--eps", "0.4", "--out", "run"])
    assert not main(["compare", "run", "run"])

    skops.io.dump(RandomForestClassifier(7, max_depth=4, random_state=0).fit(FRAME + 1e-3, LABELS), "forest.skops")
    with pytest.raises(InputError, match="differs in: model"):
        feint.evaluate("forest.skops", "data.csv", THREAT, out="run")
    threat = "features:budget=age:3,budget=pay:200,integer=age,bounds=age:18:"
    assert not main(["certify", "forest.skops", "data.csv", "--threat", threat, "--out", "limited"])
    change = feint.load("limited").adversarial - SOME[0].to_numpy()
    assert (change.age % 1 == 0).all() and change.abs().max().tolist() <= [3, 200, 0] and change.age.any()


def test_an_estimator_in_a_python_file_is_exact_on_arrays_too(tmp_path):
    code = (
        "from sklearn.tree import DecisionTreeClassifier\ntree = DecisionTreeClassifier().fit([[0, 0], [4, 0]], [0, 1])"
    )
    (tmp_path / "m.py").write_text(code)
    np.savez(tmp_path / "d.npz", x=[[0.0, 5], [1.8, 5]], y=[0, 0])
    (tmp_path / "d.csv").write_text("0,5,0\n1.8,5,0\n")
    for data in ("d.npz", "d.csv"):
        assert feint.evaluate(f"{tmp_path}/m.py:tree", tmp_path / data, THREAT).status.tolist() == [
            "certified",
            "broken",
        ]


def test_a_spreadsheet_s_file_gives_the_same(usual, tmp_path):
    text = SOME[0].assign(outcome=SOME[1]).rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "data.csv").write_bytes(f"\ufeffLoans;;;\n\n{text};;;\n".replace("\n", "\r\n").encode())
    assert (feint.evaluate(FOREST, tmp_path / "data.csv", THREAT).status == usual.status).all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age,pay,debt,y\n30,,1,good\n31,5,1,bad", "Line 2 .* no value for 'pay'"),
        ('age,pay,debt,y\n30,"3,100",1,good\n31,5,1,bad', "Line 2 .* '3,100'"),
        ("age,pay,y\n30,1,good", "lacks: debt"),
        ("age,pay,debt,y\n30,1,1,fair", "label 'fair'"),
        ("age,pay,debt,a,b\n30,1,1,good,bad", "Name it with --label"),
        ("age,pay,debt,y\n", "no samples"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        feint.evaluate(FOREST, tmp_path / "data.csv", THREAT)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (lambda: feint.evaluate(FOREST, SOME, Features(1, frozen="height")), "no feature"),
        (lambda: feint.evaluate(FOREST, SOME, Features(1, integer="pay")), "to be an integer"),
        (lambda: feint.evaluate(FOREST, SOME, Features(1, bounds={"age": (0, 20)})), "outside its bounds"),
        (lambda: feint.evaluate(FOREST, SOME, Features(1, categorical=[["age", "pay"]])), "not one-hot"),
        (lambda: feint.evaluate(FOREST, SOME, feint.L0(1)), "A table takes"),
        (lambda: feint.evaluate(FOREST, SOME, THREAT, target="fair"), "not among"),
        (lambda: feint.evaluate(FOREST, (SOME[0].assign(pay=np.nan), SOME[1]), THREAT), "no value for 'pay'"),
        (lambda: feint.evaluate(FOREST, (SOME[0].astype(str), SOME[1]), THREAT), "numbers as text"),
        (lambda: feint.evaluate(LinearRegression().fit(X, Y), SOME, THREAT), "not a fitted classifier"),
        (lambda: feint.attack(FOREST, SOME, THREAT, PGD()), "needs gradients"),
        (lambda: feint.attack(nn.Linear(4, 2), torch.rand(2, 1, 2, 2), THREAT, RegionExact()), "Flatten"),
        (lambda: Features({"age": -1}), "from 0 up"),
        (lambda: Features(1, "L0"), "metric"),
        (lambda: load_model("forest.joblib"), "skops"),
    ],
)
def test_what_does_not_fit_is_refused(job, cause):
    with pytest.raises(InputError, match=cause):
        job()


def test_the_threat_comes_back_from_json_and_from_its_spelling():
    limits = {"bounds": {"a,b": (0, None)}, "frozen": [3, "x=y"], "integer": "n", "categorical": ["c", ["r+g", "b"]]}
    for threat in (Features(1 / 3, "l2", scale="std", **limits), Features({"a:b": 0.5}), Features([1, 2]), Features()):
        assert from_entry(json.loads(json.dumps(as_entry(threat)))) == threat
        assert Features.parse(Features.spell([threat])) == [threat]


@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingClassifier(n_estimators=2),
        HistGradientBoostingClassifier(max_iter=2, categorical_features=[0]),
        RandomForestClassifier(2, categorical_features=[0]),
        KNeighborsClassifier(1),
        GridSearchCV(DecisionTreeClassifier(), {"max_depth": [2]}, cv=2),
        make_pipeline(make_column_transformer((StandardScaler(), [1, 2])), MLPClassifier(2, tol=1)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_common_estimators_load_from_skops(model, tmp_path):
    skops.io.dump(model.fit(X, Y), tmp_path / "m.skops")
    assert np.array_equal(load_model(tmp_path / "m.skops").net(X), model.predict(X))


def test_a_file_with_a_damaged_tree_or_an_unknown_function_is_refused(tmp_path):
    tree = DecisionTreeClassifier(max_depth=2).fit(X, Y)
    for array in (tree.tree_.children_left, tree.tree_.feature):
        array[0] += 1000
        skops.io.dump(tree, tmp_path / "m.skops")
        with pytest.raises(InputError, match="damaged"):
            load_model(tmp_path / "m.skops")
        array[0] -= 1000
    skops.io.dump(make_pipeline(FunctionTransformer(json.dumps), tree), tmp_path / "m.skops")
    with pytest.raises(InputError, match=r"json\.dumps, which could run code"):
        load_model(tmp_path / "m.skops")


@pytest.mark.parametrize("metric", ["Linf", "L2", "L1"])
@pytest.mark.parametrize("last", [LogisticRegression(), RandomForestClassifier(9, max_depth=4, random_state=0)])
def test_queries_on_a_pipeline_come_near_the_exact_distances(last, metric):
    threat, scaler = Features(None, metric, scale="std"), StandardScaler().fit(X)
    last.fit(scaler.transform(X), Y)
    exact = feint.evaluate(last, scaler.transform(X), threat, limit=10).rows.distance
    pipeline = make_pipeline(scaler, last)
    queried = feint.attack(pipeline, X, threat, FeatureSearch(1500), limit=10).rows
    assert (queried.distance >= exact * (1 - 1e-5)).all() and np.median(queried.distance / exact) < 1.05
    assert queried.forward.max() == 1500
    if metric == "L2":
        result = feint.evaluate(pipeline, X, threat, limit=10, effort="quick")
        assert result.rows.distance == pytest.approx(exact, rel=1e-5) and result.rows.proved.max() < 0


def test_a_pipeline_on_text_gets_every_category_that_it_knows():
    frame = FRAME.assign(job=np.array(["a", "b", "c"])[np.arange(150) % 3], owner=np.arange(150) % 2 == 0)
    encoder = make_column_transformer((OneHotEncoder(), ["job", "owner"]), remainder=StandardScaler())
    model = make_pipeline(encoder, LogisticRegression()).fit(frame, frame.job == "c")
    rows = frame[frame.job == "a"].head(6).assign(label=False)
    result = feint.evaluate(model, rows, Features({"job": 1, "age": 2}, integer="age"), effort="quick")
    assert (result.status == "broken").all() and (result.adversarial.job == "c").all()
    assert result.adversarial.owner.equals(rows.owner) and (result.adversarial.age % 1 == 0).all()
    assert "job, owner" in str(feint.evaluate(model, rows[:1], THREAT, effort="quick"))


def test_predict_has_the_last_word_over_the_scores():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.95).fit(X / X.std(0), Y)
    inner, rows = model.estimator_, (X / X.std(0))[:8]
    exact = np.abs(inner.decision_function(rows) - np.log(19)) / np.linalg.norm(inner.coef_)
    assert feint.evaluate(model, rows, feint.L2(), effort="quick").rows.distance == pytest.approx(exact, rel=0.05)


def test_a_failure_within_the_budget_is_an_error():
    def fussy(x):
        if ((x[:, 0] > 1.2) & (x[:, 0] < 5)).any():
            raise ValueError
        return x

    model = make_pipeline(FunctionTransformer(fussy), LogisticRegression()).fit(np.array([[-30.0], [6]]), [0, 1])
    assert feint.evaluate(model, np.array([[1.0], [-3]]), THREAT, effort="quick").status.tolist() == [
        "error",
        "unbroken",
    ]
    beside = np.array([[0.7], [-3], [0.1], [-1]])
    assert "error" not in feint.attack(model, beside, THREAT, FeatureSearch(100)).status


@pytest.mark.parametrize("metric", ["Linf", "L2", "L1"])
def test_a_module_is_attacked_by_gradients_within_the_same_limits(metric):
    linear, net = LogisticRegression().fit(X, Y), nn.Linear(3, 1)
    net.weight.data, net.bias.data = torch.tensor(linear.coef_).float(), torch.tensor(linear.intercept_).float()
    integer = {"integer": "age"} if metric != "L2" else {"frozen": "age"}
    limits = {"scale": {"age": 10, "pay": 500}, "bounds": {"debt": (-4, 4), "age": (18, None)}, **integer}
    data = FRAME[:20], Y[:20]
    exact = feint.evaluate(linear, data, Features(None, metric, **limits)).rows.distance
    threat = Features(float(np.median(exact)), metric, **limits)
    result = feint.evaluate(net, data, threat, effort="quick")
    assert result.cost.backward > 0 and "FeatureSearch" not in list(result.broken_by)[:1]
    assert (result.status[(exact > 0) & (exact < 0.98 * threat.eps)] == "broken").all()
    assert (result.status[exact > 1.001 * threat.eps] == "unbroken").all() and (result.adversarial.age % 1 == 0).all()
    found = feint.evaluate(net, data, Features(None, metric, **limits), effort="quick").rows.distance
    assert found == pytest.approx(exact, rel=0.03, abs=1e-4)
    assert feint.attack(net, data, threat, PGD()).counts["broken"] > 0


def test_an_attack_on_arrays_takes_an_estimator_s_scores():
    assert feint.attack(FOREST, SOME, Features(0.5, scale="std"), Square(40)).counts["broken"] > 0
    assert feint.attack(LogisticRegression().fit(X, Y), (X[:20], Y[:20]), THREAT, Square(40)).counts["broken"] > 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda():
    net = nn.Linear(3, 1)
    net.weight.data, net.bias.data = torch.tensor([[1 / 15, 1 / 800, -1]]), torch.tensor([-44 / 15 - 3000 / 800])
    threat = Features(0.3, scale={"age": 10, "pay": 500}, integer="age", bounds={"debt": (-4, 4)})
    results = [feint.evaluate(net.to(at), (FRAME[:20], Y[:20]), threat, effort="quick") for at in ("cpu", "cuda")]
    assert results[0].counts["broken"] > 0 and (results[0].status == results[1].status).all()


def test_a_row_s_queries_do_not_depend_on_the_others_and_the_task_can_be_sent():
    from feint.evaluation.request import Request

    model, attack = LogisticRegression().fit(X, Y), FeatureSearch(300)
    whole, some = (feint.attack(model, X[:12], feint.L1(), attack, limit=limit) for limit in (None, 4))
    assert np.allclose(whole.adversarial[some.rows.index], some.adversarial)
    task = Request(FOREST, SOME, *[None] * 6, 0, None).task([THREAT], None, "quick", None)
    assert cloudpickle.loads(cloudpickle.dumps(task)).fingerprints() == task.fingerprints()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_pruning_keeps_a_largest_separated_set(seed, classes):
    random = np.random.default_rng(seed)
    x, y = random.random((11, 2)), np.arange(11) % classes
    clash = (np.linalg.norm(x[:, None] - x, axis=2) <= 0.36) & (y[:, None] != y)
    kept, labels = feint.prune((x, y), feint.L2(0.18))
    mask = np.isin(x[:, 0], kept[:, 0])
    assert np.array_equal(labels, y[mask]) and not clash[mask][:, mask].any() and clash[~mask][:, mask].any(1).all()
    subsets = np.array(list(itertools.product([0, 1], repeat=11)))
    most = subsets[((subsets @ clash) * subsets).sum(1) == 0].sum(1).max()
    assert most - (classes > 2) <= len(kept) <= most


def test_pruning_makes_a_nearest_neighbour_more_robust():
    random = np.random.default_rng(0)
    y = np.arange(340) % 2
    frame = pd.DataFrame(random.normal(size=(340, 2)) + 2 * y[:, None], columns=["a", "b"]).assign(label=y)
    figures = [
        feint.evaluate(KNeighborsClassifier(1).fit(train[["a", "b"]], train.label), frame[300:], THREAT).robust_accuracy
        for train in (frame[:300], feint.prune(frame[:300], THREAT))
    ]
    assert figures[1] > figures[0] + 0.1
