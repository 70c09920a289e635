import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import feint
from feint import demo, training
from feint.core.errors import InputError
from feint.core.seeding import seeded
from feint.proofs import lipschitz_constant
from feint.training import CROWNIBP, IBP, LMT, MTLIBP, GroupSort, Nonexpansive, Parseval, Smoothing, certified

PAGE = Path(__file__).parents[2] / "docs" / "certified-training.md"


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(seed=0):
        yield


@pytest.fixture(scope="module")
def digits():
    """1,300 training and 200 test digits of 14 by 14 pixels."""
    parts = [(demo.digits(split), count) for split, count in (("train", 1300), ("test", 200))]
    return [(F.avg_pool2d(x[:count], 2), y[:count]) for (x, y), count in parts]


def cnn(norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1), norm(8), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(392, 48), nn.ReLU(), nn.Linear(48, 10)),
    )


def gradients(loss, net):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(net.parameters()))])


@pytest.mark.parametrize(
    ("method", "dual"),
    [
        (IBP(feint.Linf(0.1), 1), 1),
        (CROWNIBP(feint.Linf(0.1), 1, linear=1), 1),
        (MTLIBP(feint.Linf(0.1), 1, ordinary=0), 1),
        (LMT(feint.L2(0.1), 1), 2),
    ],
    ids=repr,
)
def test_on_a_linear_model_the_loss_is_the_worst_case(method, dual):
    net, x, y = nn.Linear(12, 4), 0.3 + 0.4 * torch.rand(16, 12), torch.arange(16) % 4
    reach = torch.linalg.vector_norm(net.weight[None] - net.weight[y][:, None], dual, 2)
    loss, expected = method(net, x, y), F.cross_entropy(net(x) + 0.1 * reach, y)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(loss, net), gradients(expected, net))


def test_the_losses_are_ordered_from_the_attack_to_the_loosest_bound(digits):
    net, threat, (x, y) = cnn().eval(), feint.Linf(0.05), digits[1]
    methods = [training.PGD(threat), CROWNIBP(threat, 1, linear=1), IBP(threat, 1), IBP(threat, 1.5)]
    losses = [float(method(net, x, y).detach()) for method in methods]
    assert losses == sorted(set(losses))
    assert losses[0] < MTLIBP(threat, 1)(net, x, y) < losses[2]
    with torch.inference_mode(), torch.autocast("cpu"):
        assert IBP(threat, 1)(net, x.clone(), y).item() == pytest.approx(losses[2])


def test_the_warm_up_starts_from_the_ordinary_loss_and_wakes_silent_units():
    net, x, y = (
        nn.Sequential(nn.Linear(3, 2), nn.ReLU(inplace=True), nn.Linear(2, 2)),
        torch.rand(4, 3),
        torch.arange(4) % 2,
    )
    net[0].weight.data.zero_()
    net[0].bias.data = torch.tensor([1.0, -3.0])
    loss = IBP(feint.Linf(0.1))(net, x, y, ramp=0)
    torch.testing.assert_close(loss, F.cross_entropy(net(x), y) + 1.5)
    assert torch.autograd.grad(loss, net[0].bias)[0][1] == -0.5


def test_batch_norm_is_bounded_with_the_statistics_of_the_batch_and_their_gradients(digits):
    net, (x, y) = cnn(nn.BatchNorm2d), digits[1]
    net[4].p, twin = 0, copy.deepcopy(net)
    twin[4].p = 0
    loss, expected = IBP(feint.Linf(0))(net, x, y), F.cross_entropy(twin(x), y)
    torch.testing.assert_close(gradients(loss, net), gradients(expected, twin), atol=1e-4, rtol=1e-3)
    assert net.training
    torch.testing.assert_close(net[1].running_var, twin[1].running_var)


def test_only_an_untrained_model_starts_sparse(digits):
    method = IBP(feint.Linf(0.1))
    net = method.build(cnn(), digits[0][0][:8])
    assert [set(net[at].weight.flatten(1).count_nonzero(1).tolist()) for at in (0, 5, 7)] == [{1}, {4}, {48}]
    for make in (demo.plain_model, demo.robust_model, demo.certified_model):
        built = method.build(make(), demo.digits()[0][:8])
        torch.testing.assert_close(built.state_dict(), make().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("growth", "factors"), [(0, [1, 1, 1, 1]), (2, [4.5, 0.5, 0.5, 0.5])])
def test_steps_grow_with_their_weights(growth, factors):
    net, method = nn.Linear(4, 2), IBP(feint.Linf(0.1), growth=growth)
    net.weight.data = (start := torch.tensor([[3.0, 0, 0, 0]] * 2)).clone()
    method(net, torch.rand(4, 4), torch.arange(4) % 2)
    net.weight.data += 0.25
    for _ in range(2):
        method.after_step(net)
    torch.testing.assert_close(net.weight.data - start, 0.25 * torch.tensor([factors] * 2))


def test_interval_training_certifies_from_its_folder(digits, tmp_path):
    (fitted, test), threat = digits, feint.Linf(0.1)
    feint.train(
        cnn(), fitted, threat, "ibp", epochs=3, batch=32, rate=3e-3, validation=8, precision="full", out=tmp_path
    )
    assert feint.certify(tmp_path, test, threat, method="ibp", effort="quick").certified_accuracy > 0.4


def test_the_same_bounds_prove_far_more_of_the_certified_model_than_of_the_robust_one():
    (x, y), threat = demo.digits(), feint.Linf(demo.EPS)
    robust, proved = (
        feint.certify(make(), (x[:40], y[:40]), threat, method="crown-ibp", effort="quick").certified_accuracy
        for make in (demo.robust_model, demo.certified_model)
    )
    assert proved > robust + 0.6


@pytest.mark.parametrize("name", ["groupsort+parseval+lmt", "nonexpansive"])
def test_lipschitz_training_certifies_in_l2_from_its_folder(name, digits, tmp_path):
    (fitted, test), threat = digits, feint.L2(0.25)
    feint.train(
        cnn(), fitted, threat, name, epochs=2, batch=32, rate=6e-3, validation=8, precision="full", out=tmp_path
    )
    result = feint.certify(tmp_path, test, threat, method="lipschitz", effort="quick")
    assert 0.4 < result.certified_accuracy <= result.robust_accuracy


def test_parseval_keeps_hidden_layers_orthonormal_and_the_last_free(digits):
    net, method, (x, y) = cnn(), Parseval(), digits[1]
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        method(net, x, y).backward()
        optimizer.step()
        method.after_step(net)
    values = [torch.linalg.svdvals(net[at].weight.detach().flatten(1)) for at in (0, 5, 7)]
    assert [bool((each - 1).abs().max() < 0.02) for each in values] == [True, True, False]


def test_a_nonexpansive_groupsort_body_has_a_constant_of_at_most_one(digits):
    x, method = digits[1][0][:8], Nonexpansive() + GroupSort()
    net = method.build(method.build(cnn(), x), x)
    for parameter in net.parameters():
        parameter.data *= 30
    assert lipschitz_constant(net[:-1], x) <= 1.001
    assert [type(net[at]).__name__ for at in (0, 2, 7)] == ["Rescaled", "MaxMin", "Linear"]
    assert type(net[0].layer) is nn.Conv2d


def test_margin_training_resumes_with_its_vectors(digits):
    net, (x, y), first, second = cnn().eval(), digits[1], LMT(feint.L2(1)), LMT(feint.L2(1))
    first(net, x, y)
    second.restore(first.state())
    assert first(net, x, y) == second(net, x, y) != LMT(feint.L2(1))(net, x, y)


def test_smoothing_adds_the_noise_that_certify_will():
    method, x = Smoothing(0.5), torch.zeros(200, 100)
    noisy = method.transform(method.batch(nn.Linear(100, 2), x, torch.zeros(200))).x
    assert abs(noisy.mean()) < 0.02 and noisy.min() < -1
    assert ((noisy.std(1) - 0.5).abs() < 2.5 / math.sqrt(200)).all()


@pytest.mark.parametrize(
    ("net", "threat", "name", "message"),
    [
        (cnn, feint.Linf(0.1), "lmt", "--norm l2"),
        (cnn, feint.L0(3), "ibp", "bounds cover"),
        (lambda: cnn(lambda channels: nn.GroupNorm(2, channels)), feint.Linf(0.1), "ibp", "layer '1'"),
        (lambda: cnn(lambda n: nn.BatchNorm2d(n, track_running_stats=False)), feint.Linf(0.1), "ibp", "statistics"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(196, 10)), feint.L2(1), "groupsort", "no nn.ReLU"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(196, 10)), feint.L2(1), "parseval", "has none"),
    ],
)
def test_what_cannot_be_proved_is_refused(net, threat, name, message, digits):
    with pytest.raises(InputError, match=message):
        feint.train(net(), digits[1], threat, name, epochs=1)


def test_the_page_names_everything():
    page = PAGE.read_text("utf-8")
    assert [name for name in certified.__all__ if f"`{name}" not in page] == []
