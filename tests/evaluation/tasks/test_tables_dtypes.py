"""A table reaches the model with the user's bounds, dtypes and categories."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import feint
from feint import Features, InputError
from feint.attacks import Square


def make_linear_model(x, weights, bias, dtype=np.float64):
    model = LogisticRegression().fit(x, np.arange(len(x)) % 2)
    model.coef_, model.intercept_ = np.array([weights], dtype), np.array([bias], dtype)
    return model


def make_mixed_frame(row_count=40):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "single": rng.normal(size=row_count).astype(np.float32),
            "double": rng.normal(size=row_count),
            "count": rng.integers(0, 3, row_count).astype(np.uint8),
            "nullable": pd.array(rng.integers(0, 9, row_count), "Int64"),
            "flag": rng.random(row_count) < 0.5,
            "risk": pd.Categorical.from_codes(rng.integers(0, 3, row_count), ["low", "mid", "high", "top"], True),
            "zone": pd.Categorical.from_codes(rng.integers(0, 3, row_count), [30, 10, 20]),
            "band": pd.cut(rng.random(row_count), [0, 0.5, 1]),
            "name": pd.array(rng.choice(["b", "a"], row_count), "string"),
        }
    )


def encode_categories(frame):
    return np.c_[frame["single"], frame["risk"].cat.codes, frame["zone"].cat.codes, frame["band"].cat.codes]


def test_data_within_the_unit_range_is_not_bounded_by_it():
    x = np.random.default_rng(0).random((20, 2))
    model, labels = make_linear_model(x, [1, 0], -1.2), np.zeros(20, int)
    expected = x[:, 0] + 0.8 < 1.2
    assert np.array_equal(feint.certify(model, (x, labels), feint.Linf(0.8)).status == "certified", expected)
    attacked = feint.attack(model, (x, labels), feint.Linf(0.8), Square(queries=50))
    assert np.array_equal(attacked.status == "unbroken", expected)
    assert feint.certify(model, (x, labels), feint.Linf(0.8), bounds=(0, 1)).certified_accuracy == 1
    assert feint.certify(feint.Model(model, bounds=(0, 1)), (x, labels), feint.Linf(0.8)).certified_accuracy == 1


def test_the_estimator_and_the_result_have_the_dtypes_of_the_frame(tmp_path):
    frame, seen_dtypes = make_mixed_frame(), []

    def encode(rows):
        seen_dtypes.append(rows.dtypes)
        return encode_categories(rows)

    labels = encode_categories(frame) @ [1, 1, 1, 0] > 2
    model = make_pipeline(FunctionTransformer(encode), LogisticRegression()).fit(frame, labels)
    threat = Features(1, integer=["count", "nullable"], scale={"single": 0.1})
    result = feint.evaluate(model, (frame, labels), threat, effort="quick", out=tmp_path)
    assert all(dtypes.equals(frame.dtypes) for dtypes in seen_dtypes)
    assert result.clean_accuracy == model.score(frame, labels) and result.robust_accuracy == 0
    examples = feint.load(tmp_path).adversarial
    assert examples.dtypes.drop("band").equals(frame.dtypes.drop("band"))
    assert examples["risk"].cat.categories.tolist() == ["low", "mid", "high", "top"]
    assert model.score(examples, labels) == 0 and examples["count"].max() <= 3


def test_a_model_that_depends_on_an_integer_dtype_is_refused_unless_the_column_stays_integer():
    frame = make_mixed_frame()[["double", "count"]]
    labels = frame["count"] > 0
    encode = FunctionTransformer(lambda rows: np.c_[rows.select_dtypes("integer").sum(axis=1)])
    model = make_pipeline(encode, DecisionTreeClassifier()).fit(frame, labels)
    with pytest.raises(InputError, match=r"dtype of count .* integer="):
        feint.evaluate(model, (frame, labels), feint.Linf(1))
    result = feint.evaluate(model, (frame, labels), Features(1, integer="count"), effort="quick")
    assert np.array_equal(result.status == "unbroken", frame["count"] == 2)


def test_a_proof_allows_for_float32_arithmetic_on_a_mixed_frame():
    # In float32, 2**24 + 0.75 rounds to 2**24, and a score of 0 is class 0. In float64 the score stays above 0.
    frame = pd.DataFrame({"small": np.float32([1.25, 1.25]), "one": np.int8([1, 1])})
    model = make_linear_model(frame, [1, 2**24], -(2**24), np.float32)
    assert model.predict(frame).all() and not model.predict(frame.assign(small=np.float32(0.75))).any()
    assert feint.certify(model, (frame, [1, 1]), Features({"small": 0.5})).certified_accuracy == 0


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    dtypes=st.lists(st.sampled_from(["float32", "float64", "Float32", "int16"]), min_size=2, max_size=2),
    kind=st.sampled_from(["linear", "tree", "histogram"]),
    seed=st.integers(0, 100),
)
def test_exact_methods_agree_with_a_grid_on_mixed_frames(dtypes, kind, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(0, 3, (40, 2)), columns=["a", "b"]).astype(dict(zip("ab", dtypes, strict=True)))
    labels = (frame["a"] > frame["b"]).to_numpy(int)
    model = {
        "linear": LogisticRegression(),
        "tree": DecisionTreeClassifier(max_depth=3, random_state=0),
        "histogram": HistGradientBoostingClassifier(max_iter=3, learning_rate=1, min_samples_leaf=5),
    }[kind].fit(frame, labels)
    result = feint.certify(model, (frame[:8], labels[:8]), feint.Linf(1.3))
    rows, examples = frame[:8].to_numpy(float), result.adversarial
    assert result.certified_accuracy == result.robust_accuracy == model.score(examples, labels[:8])
    assert np.abs(examples.to_numpy(float) - rows).max() <= 1.3
    offsets = np.stack(np.meshgrid(*[np.linspace(-1.299, 1.299, 15)] * 2), -1).reshape(-1, 2)
    grid = pd.DataFrame((rows[:, None] + offsets).reshape(-1, 2), columns=["a", "b"])
    is_robust = (model.predict(grid).reshape(8, -1) == labels[:8, None]).all(1)
    assert is_robust[result.status == "certified"].all()


class Booster:
    """Like `lightgbm.Booster`: no `classes_`, a float64 probability for each row, and categories by their codes."""

    def predict(self, rows):
        if hasattr(rows, "columns"):
            rows = np.transpose([getattr(column.array, "codes", column.array) for _, column in rows.items()])
        return expit(np.asarray(rows, np.float64).sum(1) - 1)


@pytest.mark.parametrize(("dtype", "categories"), [("float32", None), ("float64", [30, 10]), ("float32", ["z", "a"])])
def test_a_booster_matches_the_closed_form(dtype, categories):
    rng = np.random.default_rng(0)
    x, codes = rng.random((20, 2)).astype(dtype), rng.integers(0, 2, 20) * (categories is not None)
    frame, margins = pd.DataFrame(x, columns=["a", "b"]), x.sum(1) + codes - 1
    if categories is not None:
        frame["zone"] = pd.Categorical.from_codes(codes, categories)
    result = feint.attack(Booster(), (frame, (margins > 0).astype(int)), feint.Linf(0.1), Square(queries=40))
    assert result.clean_accuracy == 1
    assert np.array_equal(result.status == "unbroken", np.abs(margins) > 0.2)


def test_evaluate_takes_float64_scores_for_float32_rows():
    x = np.random.default_rng(0).random((8, 4), np.float32) / 2
    margins = x.sum(1) - 1
    result = feint.evaluate(Booster(), (x, (margins > 0).astype(int)), feint.Linf(0.05))
    assert np.array_equal(result.status == "unbroken", np.abs(margins) > 0.2)
