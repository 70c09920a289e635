from collections import namedtuple

import pytest
import torch
from torch import nn

import feint
from feint.core.errors import InputError
from feint.io import check_plausibility, describe_setup, load_model, prepare

Heads = namedtuple("Heads", "auxiliary final")
X = torch.rand(64, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
IS_HIGH = (X[:, 0] > 0.5).long()


def compute_features(x):
    return torch.cat([-x, x.roll(1, 1), -x], 1)


@pytest.mark.parametrize(
    "net",
    [
        lambda x: (x, None),
        lambda x: (x.sum(), x.argmax(1), x[:, None].expand(-1, 4, -1), x),
        lambda x: {"aux_logits": -x, "logits": x},
        lambda x: (x.softmax(1), x),
    ],
)
def test_unambiguous_output_needs_no_labels(net):
    assert torch.equal(prepare(net, X)[0](X), X)


@pytest.mark.parametrize("row_count", [3, 64])
@pytest.mark.parametrize(
    "net", [lambda x: (x, compute_features(x)), lambda x: [compute_features(x), x], lambda x: (x[:, :1], x)]
)
def test_labels_tell_scores_from_features(net, row_count, refused):
    rows = torch.cat([(Y == 2).nonzero()[:1, 0], torch.arange(row_count - 1)])
    assert torch.equal(prepare(net, (X[rows], Y[rows]))[0](X), X)
    refused("output_key", net, X)


def test_accuracy_outweighs_a_matching_width():
    model, _ = prepare(lambda x: (-x[:, :2], x), (X[Y < 2], Y[Y < 2]))
    assert torch.equal(model(X), X)


@pytest.mark.parametrize(
    ("net", "keys"),
    [
        (lambda x: (-x, x), [1, "1", -1]),
        (lambda x: [2 * x, x], [1]),
        (lambda x: Heads(-x, x), [1, "final"]),
        (lambda x: {"output": -x, "head.2": x}, [1, "head.2"]),
        (lambda x: ([-x, x], -x), ["0.1"]),
    ],
)
def test_heads_of_one_width_need_output_key(net, keys, refused):
    refused("several outputs.*output_key", net, (X, Y))
    refused("output_key=5 names no output", feint.Model(net, output_key=5), (X, Y))
    for key in keys:
        model, data = prepare(load_model(net, output_key=key), (X, Y))
        assert torch.equal(model(X), X)
        assert f"output {key} is read as the scores of 3 classes" in describe_setup(model, data)["output"]


def test_evaluate_measures_the_selected_output():
    top_two = X.topk(2).values
    expected = float((top_two[:, 0] - top_two[:, 1] > 0.2).float().mean())
    model = feint.Model(lambda x: (0 * x, x), output_key=1)
    assert feint.evaluate(model, (X, Y), feint.Linf(0.1), effort="quick").robust_accuracy == expected


def test_trained_directory_keeps_output_key(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n"
        "    def forward(self, x):\n        return -x, super().forward(x)\n"
        "net = Net(3, 3)\n"
    )
    model = load_model(f"{tmp_path}/net.py:net", output_key=1)
    feint.train(model, (X, Y), feint.Linf(0), "plain", epochs=1, out=tmp_path / "trained")
    assert prepare(tmp_path / "trained", (X, Y))[0].output_key == "1"


@pytest.mark.parametrize(
    ("net", "reading"),
    [(lambda x: x[:, 0] - 0.5, "logit"), (lambda x: (9 * x[:, :1] - 4.5).sigmoid(), "probability")],
)
@pytest.mark.parametrize("data", [(X, IS_HIGH), X], ids=["labelled", "unlabelled"])
def test_unambiguous_single_score(net, reading, data):
    check_plausibility(*(prepared := prepare(net, data)))
    assert prepared[0].output == reading
    assert torch.equal(prepared[0](X).argmax(1), IS_HIGH)


@pytest.mark.parametrize("net", [lambda x: x[:, 0], lambda x: 1.2 * x[:, 0] - 0.1])
def test_unbounded_probability_needs_output_key(net):
    with pytest.raises(InputError, match="output_key='probability'"):
        check_plausibility(*prepare(net, (X, IS_HIGH)))
    check_plausibility(*(prepared := prepare(feint.Model(net, output_key="probability"), (X, IS_HIGH))))
    assert torch.equal(prepared[0](X).argmax(1), IS_HIGH)


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (lambda x: 40 + x.sum(1), X),
        (lambda x: -40 - x.sum(1), X[:2]),
        (lambda x: x + torch.tensor([0, 50, 20]), X),
        (lambda x: (4 * x - 2).sigmoid(), X),
        (lambda x: torch.ones(len(x), dtype=torch.long), X),
    ],
    ids=["regressor", "few_samples", "vector_regressor", "multi_label", "constant"],
)
def test_unlabelled_data_needs_a_classifier(net, x):
    with pytest.raises(InputError, match=r"(?s)no labels.*criterion"):
        check_plausibility(*prepare(net, x))


def test_allow_one_class():
    prepared = prepare(nn.Identity(), X[Y == 0])
    check_plausibility(*prepared, allow_one_class=True)
    with pytest.raises(InputError, match="class 0 for every sample"):
        check_plausibility(*prepared)
    for net in (lambda x: 40 + x.sum(1), lambda x: 0 * x + torch.arange(3)):
        with pytest.raises(InputError, match="for every sample"):
            check_plausibility(*prepare(net, X), allow_one_class=True)


def test_unlabelled_classifiers_pass():
    one_outlier = torch.cat([X[Y == 0].repeat(9, 1), X[Y == 1][:1]])
    for net, x in [
        (nn.Identity(), X),
        (nn.Softmax(1), X),
        (nn.Identity(), X[Y == 0][:5]),
        (nn.Identity(), one_outlier),
    ]:
        model, data = prepare(net, x)
        check_plausibility(model, data)
        assert model.cost.forward == 0


def test_jobs_check_plausibility():
    with pytest.raises(InputError, match="criterion"):
        feint.evaluate(lambda x: 40 + x.sum(1), X, feint.Linf(0.1))


def test_predict_may_return_float64():
    class Booster:
        def predict(self, rows):
            return torch.tensor(rows[:, 0] - 0.5).double().sigmoid().numpy()

    expected = float(((X[:, 0] - 0.5).abs() > 0.1).float().mean())
    assert feint.evaluate(Booster(), (X, IS_HIGH), feint.Linf(0.1), effort="quick").robust_accuracy == expected


def test_two_inputs_are_not_taken_for_images_with_masks():
    with pytest.raises(InputError, match="2 inputs"):
        feint.evaluate(nn.Bilinear(3, 3, 3), ((X, X), Y), feint.Linf(0.1))
