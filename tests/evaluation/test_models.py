"""Models as people really have them get the figure of the plain model."""

import copy
import random

import numpy as np
import pytest
import torch
from masks import OPAQUE, RECOVERABLE, Wrapped
from scipy.stats import norm
from torch import nn

import feint
from feint import demo

THREAT = feint.Linf(0.22)


@pytest.fixture(scope="module")
def data():
    x, y = demo.digits()
    return x[:40], y[:40]


@pytest.fixture
def net():
    return demo.robust_model()


@pytest.fixture(scope="module")
def plain(data):
    result = feint.evaluate(demo.robust_model(), data, THREAT)
    assert 0.1 < result.robust_accuracy < 0.7
    return result


@pytest.fixture(scope="module")
def light(data):
    """A linear model of the digits and its result, for random models, whose draws make a convolution slow."""
    x, y = demo.digits("train")
    flat, net = x.flatten(1), nn.Sequential(nn.Flatten(), nn.utils.skip_init(nn.Linear, 784, 10, bias=False))
    net[1].weight.data = torch.linalg.solve(flat.T @ flat + 300 * torch.eye(784), flat.T @ torch.eye(10)[y]).T
    result = feint.evaluate(net, data, feint.Linf(0.12))
    assert 0.1 < result.robust_accuracy < result.clean_accuracy - 0.25
    return net, result


def assert_same(result, plain, samples=0):
    assert result.clean_accuracy == plain.clean_accuracy
    assert np.sum((result.status == "unbroken") != (plain.status == "unbroken")) <= samples
    assert "error" not in result.status


@pytest.mark.parametrize("name", RECOVERABLE)
def test_masked_gradients_are_recovered(name, net, data, plain):
    model = RECOVERABLE[name](net)
    result = feint.evaluate(model, data, THREAT)
    # Activations in native code cannot be softened, which leaves the search about as strong as AutoAttack.
    assert_same(result, plain, 1 + ("native code" in name))
    assert result.cost.forward < 3 * plain.cost.forward
    with torch.no_grad():
        answers = model(result.adversarial.clone())
    assert np.array_equal((answers if answers.ndim == 1 else answers.argmax(1)) == data[1], result.status == "unbroken")


@pytest.mark.parametrize("mask", OPAQUE.values(), ids=OPAQUE)
def test_scores_alone_come_near(mask, net, data, plain):
    standing = plain.status == "unbroken"
    rows = ~standing | (standing.cumsum() == 1)  # more survivors would only spend their queries
    result = feint.evaluate(mask(net), [part[rows] for part in data], THREAT)
    assert np.sum(result.status != plain.status[rows]) <= 1 and "error" not in result.status
    assert any("scores alone" in note for note in result.notes)


@pytest.mark.parametrize(
    ("mask", "note"),
    [
        ("softmax", "logits from before"),
        ("round(255 x) / 255", "through round"),
        ("zero backward pass", "BPDA"),
    ],
)
def test_the_result_says_how(mask, note, net, data):
    assert note in str(feint.evaluate(RECOVERABLE[mask](net), data, THREAT, effort="quick"))


def test_a_users_surrogate_is_used(net, data, plain):
    order = torch.randperm(784, generator=torch.Generator().manual_seed(0))
    shuffle = feint.BPDA(lambda x: x.flatten(1).numpy()[:, order], lambda x: x.flatten(1)[:, order])
    unshuffle = nn.Linear(784, 784, bias=False)
    unshuffle.weight.data = torch.eye(784)[:, order]
    result = feint.evaluate(nn.Sequential(shuffle, unshuffle, nn.Unflatten(1, (1, 28, 28)), net), data, THREAT)
    assert_same(result, plain, 1)
    assert result.least_effort.backward >= 19 and not result.notes


@pytest.mark.parametrize(
    "cut", [torch.Tensor.detach, lambda x: torch.tensor(x.detach().numpy()), lambda x: (4096 * x).int() / 4096]
)
def test_a_cut_in_one_branch_is_found_although_the_other_has_a_gradient(cut, net, data, plain):
    def model(x):
        hidden = net[:2](x)
        decoy = net[2](hidden).roll(1, 1)
        return net[3:](decoy + (net[2](cut(hidden)) - net[2](cut(hidden)).roll(1, 1)))

    assert_same(feint.evaluate(model, data, THREAT), plain, 1)


def test_gradients_that_miss_a_branch_beyond_repair_are_noticed():
    weight, x, y, margins = two_classes(60, 30)
    seen = torch.tensor(weight).float() * (torch.arange(30) < 20)
    hidden = weight - seen.numpy()

    def model(x):
        return (x - 0.5) @ seen + torch.tensor((x.detach().numpy() - 0.5) @ hidden).float()

    nearest = margins / np.abs(weight).sum()
    result = feint.evaluate(model, (x, y), feint.Linf(float(np.median(nearest))))
    assert np.array_equal(result.status == "unbroken", nearest > np.median(nearest))
    assert result.summary.doubts


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7, 0.9])
def test_a_decision_threshold_is_honoured(threshold):
    weight, x, _, _ = two_classes(100)
    weight = torch.tensor(5 * weight).float()
    gaps = (torch.tensor(x) - 0.5) @ weight - torch.tensor(threshold).logit()
    nearest = (gaps.abs() / weight.abs().sum()).numpy()

    def model(x):
        return (((x - 0.5) @ weight).sigmoid() > threshold).long()

    result = feint.evaluate(model, (x, (gaps > 0).long()), feint.Linf(float(np.median(nearest))))
    assert np.array_equal(result.status == "unbroken", nearest > np.median(nearest))


def test_logits_that_are_not_the_whole_answer_are_given_up():
    weight, x, _, _ = two_classes(200)
    logits = (x - 0.5) @ weight
    order = np.argsort(-logits)[: (logits > 0).sum()]  # the first, which are studied, cannot show the prior
    x, nearest = x[order], (logits[order] + 0.1) / np.abs(weight).sum()

    def model(x):
        return (((x - 0.5) @ torch.tensor(weight).float()).detach().numpy() > -0.1).astype(int)

    result = feint.evaluate(model, (x, np.ones(len(x), int)), feint.Linf(0.07), effort="quick")
    assert (result.status[nearest < 0.067] == "broken").all() and (result.status[nearest > 0.07] == "unbroken").all()
    assert "searched again" in str(result)
    result = feint.evaluate(model, (x, np.ones(len(x), int)), feint.Linf(), effort="quick")
    assert np.quantile(result.rows.distance / nearest, 0.9) < 1.05 and "searched again" in str(result)


@pytest.mark.parametrize("by_sample", [False, True])
def test_votes_are_attacked_through_the_voters(by_sample, light, data):
    net, plain = light

    def model(x):
        copies = x.repeat_interleave(3, 0) if by_sample else x.repeat(3, 1, 1, 1)
        votes = nn.functional.one_hot(net(copies + 0.001 * torch.randn_like(copies)).argmax(1), 10)
        return (votes.view(-1, 3, 10).sum(1) if by_sample else votes.view(3, -1, 10).sum(0)) / 3

    result = feint.evaluate(model, data, plain.threats, effort="quick")
    assert result.robust_accuracy <= plain.robust_accuracy + 0.05 and "vote" in str(result)


def test_a_model_whose_rows_depend_on_each_other_is_refused(net, data):
    with pytest.raises(feint.InputError, match="others in its batch"):
        feint.evaluate(nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), net), data, THREAT)


class Output:
    def __init__(self, logits):
        self.logits = logits


@pytest.mark.parametrize("after", [lambda z: (z, z.sum()), lambda z: {"features": 0, "logits": z}, Output])
def test_scores_may_come_wrapped(after, net, data, plain):
    assert_same(feint.evaluate(Wrapped(net, after=after), data, THREAT), plain)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_may_be_called_with_gradients_off(context, net, data, plain):
    with context():
        result = feint.evaluate(net, (data[0].clone(), data[1].clone()), THREAT)
    assert_same(result, plain)
    assert result.cost == plain.cost


@pytest.mark.parametrize("as_function", [False, True])
def test_train_mode_is_left_as_it_was(as_function, net, data, plain):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Dropout(), net).train()
    net[0].weight.grad = torch.ones_like(net[0].weight)
    before, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    assert_same(feint.evaluate((lambda x: model(x)) if as_function else model, data, THREAT), plain, 1)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert (net[0].weight.grad == 1).all() and net[2].weight.grad is None
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


@pytest.mark.parametrize("same_type", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_weights_of_any_type(dtype, same_type, net, data, plain):
    x = data[0].to(dtype) if same_type else data[0]
    result = feint.evaluate(net.to(dtype), (x, data[1]), THREAT)
    assert_same(result, plain, 2)
    assert result.adversarial.dtype == x.dtype
    assert (result.adversarial.double() - x.double()).abs().max() <= THREAT.eps
    assert np.array_equal(net(result.adversarial.to(dtype)).argmax(1) == data[1], result.status == "unbroken")


def test_nan_in_some_gradient_entries_leaves_the_rest(net, data, plain):
    assert_same(feint.evaluate(Wrapped(net, lambda x: x.sqrt().square()), data, THREAT), plain, 2)


@pytest.mark.parametrize("raises", [False, True])
def test_samples_on_which_the_model_fails_are_errors(raises, net, data, plain):
    x, bad = data[0].clone(), [0, 17]
    x[bad, 0, 0, 0] = 1  # out of every other sample's reach

    def model(x):
        failing = x[:, 0, 0, 0] > 0.7
        if raises and failing.any():
            raise RuntimeError("no")
        return net(x) + torch.where(failing, torch.nan, 0)[:, None]

    result = feint.evaluate(model, (x, data[1]), THREAT)
    assert np.flatnonzero(result.status == "error").tolist() == bad
    assert result.robust_accuracy <= np.sum(np.delete(plain.status, bad) == "unbroken") / len(x)
    assert "status error" in str(result)


def test_nan_within_the_budget_is_never_robust(net, data):
    model = Wrapped(net, lambda x: x + 0 * (0.1 - x[:, :, :1].amax(3, keepdim=True)).sqrt())
    result = feint.evaluate(model, data, THREAT)
    assert result.robust_accuracy == 0 and "error" in result.status


@pytest.mark.parametrize("most", [3, 20])
def test_the_batch_shrinks_until_it_fits(most, net, data, plain):
    def model(x):
        if len(x) > most:
            raise torch.OutOfMemoryError("out of memory")
        return net(x)

    assert_same(feint.evaluate(model, data, THREAT), plain, 1)


def test_a_model_may_take_only_one_sample_at_a_time(net, data, plain):
    model, few = Wrapped(net, lambda x: x.view(1, 1, 28, 28)), (data[0][:6], data[1][:6])
    assert np.array_equal(feint.evaluate(model, few, THREAT, effort="quick").status, plain.status[:6])


def test_a_model_that_never_answers_is_refused(net, data):
    with pytest.raises(feint.InputError, match="NaN"):
        feint.evaluate(Wrapped(net, after=lambda z: z * torch.nan), data, THREAT)


def two_classes(count=40, features=6):
    """Weights, inputs, classes and margins of a linear rule."""
    generator = np.random.default_rng(0)
    weight, x = generator.normal(size=features), generator.uniform(0.3, 0.7, (count, features)).astype("f")
    scores = (x - 0.5) @ weight
    return weight, x, (scores > 0).astype(int), np.abs(scores)


@pytest.mark.parametrize(("ball", "dual"), [(feint.Linf, 1), (feint.L2, 2)])
@pytest.mark.parametrize("estimator", [False, True])
def test_labels_alone_get_label_only_attacks(estimator, ball, dual):
    weight, x, y, margins = two_classes()

    class Estimator:
        def predict(self, x):
            return ((np.asarray(x) - 0.5) @ weight > 0).astype(int)

    nearest = margins / np.linalg.norm(weight, dual)
    eps = float(np.median(nearest))
    model = Estimator() if estimator else lambda x: Estimator().predict(x).tolist()
    result = feint.evaluate(model, (x, y), ball(eps), effort="quick")
    assert (result.status[nearest < 0.95 * eps] == "broken").all()
    assert (result.status[nearest > eps] == "unbroken").all()
    assert result.cost.backward == 0 and "only labels" in str(result)


@pytest.mark.parametrize("source", ["torch", "numpy", "own"])
def test_a_random_model_gets_its_expected_accuracy(source):
    weight, x, y, margins = two_classes(200, 30)
    own, layer = torch.Generator().manual_seed(0), nn.Linear(30, 1)
    layer.weight.data, layer.bias.data = (
        torch.tensor(weight[None]).float(),
        torch.tensor([-weight.sum() / 2]).float(),
    )
    noise = {
        "torch": torch.randn_like,
        "numpy": lambda x: torch.tensor(np.random.normal(size=x.shape)).float(),
        "own": lambda x: torch.randn(x.shape, generator=own),
    }[source]
    result = feint.evaluate(Wrapped(layer, lambda x: x + 0.1 * noise(x)), (x, y), feint.Linf(0.01))
    spread, shift = 0.1 * np.linalg.norm(weight), 0.01 * np.abs(weight).sum()
    assert result.clean_accuracy == pytest.approx(norm.cdf(margins / spread).mean(), abs=0.015)
    assert result.robust_accuracy == pytest.approx(norm.cdf((margins - shift) / spread).mean(), abs=0.015)
    # Nearly every sample is wrong on some draw, and that is no break.
    assert (result.status[margins - shift > spread] == "unbroken").all()
    assert "is random" in str(result)


def test_random_resizing_is_averaged_over(light, data):
    net, plain = light

    def resized(x):
        size = random.choice([26, 28, 30])
        return nn.functional.pad(nn.functional.interpolate(x, size, mode="bilinear"), [(28 - size) // 2] * 4)

    model, y = Wrapped(net, resized), data[1]
    result = feint.evaluate(model, data, plain.threats, effort="quick")
    random.seed(0)
    ours, unaware = (
        np.mean([model(examples).argmax(1) == y for _ in range(150)])
        for examples in (result.adversarial, plain.adversarial)
    )
    assert result.robust_accuracy == pytest.approx(ours, abs=0.04) and ours < unaware


def test_late_classes_of_a_label_only_model_stay_apart_on_unlabelled_data():
    x = torch.cat([torch.full((300, 1), 0.15), torch.full((4, 1), 0.75)])
    result = feint.evaluate(lambda x: (x[:, 0] * 10).floor().clamp(0, 9).long(), x, feint.L2(0.1), effort="quick")
    assert result.rows.label[-4:].tolist() == [7] * 4 and result.robust_accuracy == 0
