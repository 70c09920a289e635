"""`evaluate` in sparse norms, on unions, with a target, and with no budget, against closed forms."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from attacks.bench import Linear
from masks import Wrapped
from scipy.optimize import linprog
from torch import nn

import feint
from feint import demo
from feint.cli import main
from feint.evaluation.search.efforts import EFFORTS

pytestmark = pytest.mark.usefixtures("search_alone")
SHAPE = (3, 4, 4)


@pytest.fixture(scope="module")
def problem():
    net = Linear(SHAPE, classes=5)
    return net, *net.samples(40)


def exact_distances(net, x, y, ball):
    """The smallest distance to another class. In sparse norms, take the most useful entries first."""
    if ball in (feint.Linf, feint.L2):
        return net.nearest(x, y, ball.norm).numpy()
    weight, flat = net.weight.detach(), x.flatten(1)[:, None]
    normals = weight - weight[y, None]
    gaps, room = -(normals * (flat - 0.5)).sum(2, keepdim=True), torch.where(normals > 0, 1 - flat, flat)
    if ball is feint.L1:
        slopes, order = normals.abs().sort(2, descending=True)
        gains = slopes * room.gather(2, order)
        distance = ((gaps - gains.cumsum(2) + gains).clamp_min(0).minimum(gains) / slopes).sum(2)
    else:
        gains = (normals.abs() * room).unflatten(2, (3 if ball is feint.Pixels else 1, -1)).sum(2)
        distance = (gains.sort(2, descending=True).values.cumsum(2) <= gaps).sum(2) + 1.0
    return distance.scatter(1, y[:, None], torch.inf).amin(1).numpy()


@pytest.mark.parametrize("scores_only", [False, True])
@pytest.mark.parametrize("threat", [feint.L1(0.1), feint.L0(1), feint.Pixels(1)], ids=str)
def test_it_is_exact_in_sparse_norms(threat, scores_only, monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", replace(EFFORTS["standard"], queries=1000))  # enough for 48 entries
    net = Linear(SHAPE, classes=3)
    x = torch.rand(60, *SHAPE, generator=torch.Generator().manual_seed(0))
    y = net(x).argmax(1)
    weight = net.weight.detach().numpy()
    model = (lambda x: (x.detach().numpy().reshape(len(x), -1) - 0.5) @ weight.T) if scores_only else net
    holds = exact_distances(net, x, y, type(threat)) > threat.eps
    result = feint.evaluate(model, (x, y), threat)
    assert 0 < holds.sum() < 60 and np.array_equal(result.status == "unbroken", holds)
    assert threat.contains(result.adversarial, x, (0, 1)).all()


@pytest.mark.parametrize("ball", [feint.Linf, feint.L2, feint.L1, feint.L0, feint.Pixels])
def test_with_no_budget_it_finds_the_smallest_distances(ball, problem):
    net, x, y = problem
    truth, result = exact_distances(net, x, y, ball), feint.evaluate(net, (x, y), ball())
    assert (result.rows.distance >= truth * (1 - 1e-3)).all()
    assert (result.rows.distance <= truth * 1.01 + 1e-4).all()
    assert (net(result.adversarial).argmax(1) != y).all()
    curve = result.curve
    assert (curve[0].eps, curve[0].accuracy, curve[-1].accuracy) == (0, 1, 0)
    assert all(point.accuracy == np.mean(result.rows.distance > point.eps) for point in curve)


def test_with_no_budget_and_labels_alone_it_comes_near(problem):
    net, x, y = problem
    result = feint.evaluate(net.labels, (x[:8], y[:8]), feint.L2(), effort="quick")
    assert 1 <= np.median(result.rows.distance / exact_distances(net, x[:8], y[:8], feint.L2)) < 1.15
    with pytest.raises(feint.InputError, match="needs a budget"):
        feint.evaluate(net.labels, (x, y), feint.L1())


def test_a_union_takes_the_worst_case_for_each_sample(problem, tmp_path):
    net, x, y = problem
    distances = {ball: exact_distances(net, x, y, ball) for ball in (feint.Linf, feint.L2, feint.L1)}
    members = [ball(float(np.median(values))) for ball, values in distances.items()]
    holds = np.stack([values > member.eps for values, member in zip(distances.values(), members, strict=True)])
    result = feint.evaluate(Linear(SHAPE, 5), (x, y), feint.Union(*members), out=tmp_path)
    assert holds.all(0).sum() < holds.sum(1).min() and np.array_equal(result.status == "unbroken", holds.all(0))
    assert torch.stack([member.contains(result.adversarial, x, (0, 1)) for member in members]).any(0).all()
    assert feint.load(tmp_path).threats == result.threats and feint.check(tmp_path, Linear(SHAPE, 5), (x, y)).passed


def test_with_a_target_it_reaches_all_that_a_linear_program_does(problem):
    net, x, y = problem
    weight, targets, needed = net.weight.detach().double().numpy(), (y + 2) % 5, []
    for point, target in zip(x.flatten(1).double().numpy(), targets, strict=True):
        rivals, count = weight - weight[target], len(point)
        limits = np.block(
            [[rivals, np.zeros((5, 1))], *([sign * np.eye(count), -np.ones((count, 1))] for sign in (1, -1))]
        )
        sides = np.append(-rivals @ (point - 0.5), np.zeros(2 * count))
        needed.append(linprog(np.eye(count + 1)[-1], limits, sides, bounds=(None, None)).fun)
    eps = float(np.median(needed))
    result = feint.evaluate(net, (x, y), feint.Linf(eps), target=targets)
    reached = (net(result.adversarial).argmax(1) == targets).numpy()
    assert np.array_equal(reached, result.status == "broken") and result.success_rate == reached.mean()
    assert reached[np.array(needed) < 0.98 * eps].all() and not reached[np.array(needed) > eps].any()


def test_a_random_model_with_no_budget_gets_more_than_lucky_draws(problem):
    net, x, y = problem
    model = Wrapped(net, lambda x: x + 0.005 * torch.randn_like(x))
    result = feint.evaluate(model, (x, y), feint.L2(), effort="quick")
    assert result.robust_accuracy < 0.2
    assert np.mean([model(result.adversarial).argmax(1) == y for _ in range(50)]) < 0.2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--norm", "linf,l2", "--eps", "0.1,1"], {"threat": "Linf 0.1 or L2 1"}),
        (["--norm", "L0", "--eps", "3"], {"threat": "L0 3"}),
        (["--norm", "l2"], {"eps": None, "robust_accuracy": 0}),
        (["--eps", "1", "--target", "3"], {"robust_accuracy": 0}),
        (["--eps", "0.3", "--suite", "autoattack"], {"robust_accuracy": 0}),
    ],
)
def test_the_command_line_takes_them_all(flags, expected, tmp_path, capsys):
    assets = demo.ASSETS
    job = ["evaluate", f"{assets.parent}/models.py:plain_model", str(assets / "digits-test.npz"), "--limit", "6"]
    assert main([*job, *flags, "--json", "--out", str(tmp_path / "run")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert {key: printed[key] for key in expected} == expected
    assert all(flag.lower() in printed["command"].replace(".0", "") for flag in flags)
    assert main(["check", str(tmp_path / "run"), "--trust-code"]) == 0


@pytest.mark.parametrize(
    ("threat", "options", "message"),
    [
        ([feint.Linf(0.1), feint.L2(1)], {}, "feint.Union"),
        ([feint.Linf(0.1), feint.Linf()], {}, "budgets, or none"),
        (feint.L0(3), {"suite": "autoattack"}, "Linf, L2 or L1"),
        (feint.L2(1), {"suite": "autoattack", "target": 1}, "untargeted"),
        (feint.L2(1), {"suite": "best"}, "one of autoattack"),
    ],
)
def test_what_has_no_meaning_is_refused(threat, options, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(nn.Linear(3, 2), torch.rand(4, 3), threat, **options)


def test_nan_nearer_than_any_example_is_an_error_with_no_budget(problem):
    net, x, _ = problem
    x = x.clone()
    x[:, 0, 0, 0] = 0.5
    model = Wrapped(net, lambda x: x + 0 * (1e-6 - (x[:, :1, :1, :1] - 0.5).abs()).sqrt())
    result = feint.evaluate(model, (x, net(x).argmax(1)), feint.Linf(), effort="quick")
    assert (result.status == "error").all() and result.accuracy_at(0.001) == 0


def test_a_random_model_with_a_target_scores_its_figure(problem):
    net, x, y = problem
    model = Wrapped(net, lambda x: x + 0.05 * torch.randn_like(x))
    result = feint.evaluate(model, (x, y), feint.Linf(0.01), target=(y + 2) % 5, effort="quick")
    torch.manual_seed(0)
    scored = np.mean([model(result.adversarial).argmax(1) == y for _ in range(200)])
    assert result.robust_accuracy == pytest.approx(scored, abs=0.025)
