"""Each study on linear models, where its answer is known."""

import math

import numpy as np
import pytest
import torch
import toy
from scipy import stats

import feint
from feint import L1, L2, Linf
from feint.attacks import BIM, FGSM
from feint.studies import Clever, Grid, Map, Noise, Subspace, Target, Transfer
from feint.studies.subspace import aligned_in_l2, aligned_in_linf
from feint.studies.weibull import upper_end

NET = toy.net().requires_grad_(False)
X, Y = toy.samples(60, NET)
NORMAL = NET[1].weight[1] - NET[1].weight[0]
LEAD = NET(X).diff()[:, 0] * (2 * Y - 1)
RIGHT = LEAD > 0


def column(findings, heading, name="samples"):
    return np.array(findings.details[name].column(heading))


def test_target_finds_the_distance_to_the_plane_and_no_attacker_beats_it():
    findings = feint.study(Target(Linf(0.02), source=0, target=1, queries=150), NET, (X, Y), limit=9)
    rows = column(findings, "Index")
    true = (LEAD[rows].clamp_min(0) / NORMAL.abs().sum()).numpy()
    assert findings.samples == 9 and (Y[rows] == 0).all()
    assert column(findings, "Gradients, Linf") == pytest.approx(true, rel=0.01)
    for attacker in ("Labels only, Linf", "Scores only, Linf"):
        assert (column(findings, attacker) >= 0.999 * true).all()
        assert np.median(column(findings, attacker)) < 2 * np.median(true)
    worth = (NORMAL * ((NORMAL > 0).float() - X[rows].flatten(1))).sort(descending=True).values.cumsum(1)
    fewest = ((worth <= LEAD[rows, None]).sum(1) + 1) * RIGHT[rows]
    assert column(findings, "Gradients, Pixels").tolist() == fewest.tolist()
    row = findings.table["Gradients, Linf"]
    assert (row["Half"], row["All"]) == pytest.approx((np.median(true), true.max()), rel=0.01)
    assert row["Within Linf 0.02"] == (true <= 0.02).mean()


def test_a_grid_cell_is_the_share_within_reach_of_its_steps():
    budgets, sizes = [0.01, 0.03], [0.002, 0.02]
    table = feint.study(Grid(budgets=budgets, step_sizes=sizes, attack=BIM(steps=3)), NET, (X, Y)).table
    for eps, (_, *cells) in zip(budgets, table.rows, strict=True):
        reaches = [*(min(eps, 3 * size) for size in sizes), eps]
        assert cells == pytest.approx([1 - toy.robust(X, Y, reach).mean() for reach in reaches])


def test_a_targeted_grid_leaves_out_the_samples_of_the_target():
    grid = Grid(budgets=0.02, step_sizes=0.02, attack=BIM(steps=1), target=1, compare=False)
    assert feint.study(grid, NET, (X, Y)).table.rows[0][1] == pytest.approx(1 - toy.robust(X, Y, 0.02)[Y == 0].mean())


def test_the_transfer_matrix_is_each_model_on_each_other_s_sign_step():
    nets = [toy.net().requires_grad_(False) for _ in range(3)]
    for seed, net in enumerate(nets[1:], 1):
        net[1].weight += 0.5 * toy.net(seed)[1].weight.detach()
        net[1].bias.copy_(-net[1].weight.sum(1) / 2)
    others = {"b": nets[1], "c": nets[2]}
    table = feint.study(Transfer(Linf(0.02), FGSM()), nets[0], (X, Y), others=others).table

    def accuracy(model, sources):
        normal = sum(net[1].weight.diff(dim=0) for net in sources).view(1, 1, 6, 6)
        x = X - 0.02 * normal.sign() * (2 * Y - 1).view(-1, 1, 1, 1)
        return float(((model(x).argmax(1) == Y) & (model(X).argmax(1) == Y)).double().mean())

    for name, source in zip(["Sequential", "b", "c"], nets, strict=True):
        rest = [net for net in nets if net is not source]
        expected = [accuracy(model, [source]) for model in (*nets, lambda x: sum(n(x).softmax(1) for n in rest))]  # noqa: B023
        assert list(table[name].values())[1:-1] == pytest.approx(expected)
        assert table["Itself, by evaluate"][name] == pytest.approx(accuracy(source, [source]))
        assert table["The others together"][name] == pytest.approx(accuracy(source, rest), abs=0.04)


def test_what_transfers_counts_against_a_model_that_the_search_left_unbroken(monkeypatch):
    search = feint.api.evaluate
    monkeypatch.setattr(feint.api, "evaluate", lambda model, data, _, **given: search(model, data, Linf(0), **given))
    findings = feint.study(Transfer(Linf(0.02), FGSM()), NET, (X, Y), others={"copy": toy.net()})
    assert findings.table["Itself, by evaluate"]["copy"] == pytest.approx(toy.robust(X, Y, 0.02).mean())
    assert any("evaluate missed on copy" in note for note in findings.notes)


def test_noise_must_be_larger_by_the_root_of_the_dimension():
    findings = feint.study(Noise(L2(0.05), draws=16), NET, (X, Y))
    table, margins = findings.table, (LEAD / NORMAL.norm()).numpy()
    assert table["The attack"]["Accuracy at L2 0.05"] == pytest.approx((margins > 0.05).mean())

    def expected(size):
        return (stats.norm.cdf(6 * margins / size) * (margins > 0)).mean()

    sizes, shares = (column(findings, name, "curves")[:4] for name in ("Size", "Gaussian noise"))
    assert shares == pytest.approx([expected(size) for size in sizes], abs=0.03)
    assert expected(table["Gaussian noise"]["As harmful at"]) == pytest.approx((margins > 0.05).mean(), abs=0.04)
    # A linear model has one best change for each class, so it serves any sample of that class.
    assert table["Another's, same class"]["Accuracy at L2 0.05"] == pytest.approx((margins > 0.05).mean(), abs=0.02)
    assert table["Another sample's"]["Times the budget"] > 1.5


@pytest.mark.parametrize(("ball", "dual"), [(Linf, 1), (L2, 2), (L1, math.inf)])
def test_clever_is_the_true_distance_on_a_linear_model(ball, dual):
    net = toy.net(classes=5).requires_grad_(False)
    x, y = (part[1:6] for part in toy.samples(6, net))
    findings = feint.study(Clever(ball(0.9), batches=3, points=2, compare=False), net, (x, y))
    normals, scores = net[1].weight[y][:, None] - net[1].weight, net(x)
    true = ((scores.amax(1, keepdim=True) - scores) / normals.norm(dual, dim=2)).nan_to_num(9).amin(1).clamp_max(0.9)
    assert column(findings, "CLEVER (estimate)") == pytest.approx(true.numpy(), rel=1e-4)
    assert findings.warnings == [] and "no certificate" in findings.verdict


def test_clever_beside_the_certified_exact_and_attacked_distances():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).requires_grad_(False)
    x = torch.rand(40, 6)
    net[2].bias -= net(x).mean(0)
    findings = feint.study(Clever(Linf(0.5), batches=10, points=10, prove=60), net, (x, net(x).argmax(1)), limit=4)
    certified, exact, attacked = (column(findings, name) for name in ("Certified", "Exact", "Attacked"))
    assert (certified > 0).all() and (certified <= exact).all() and (exact <= attacked * 1.0001).all()
    ratio = np.median(column(findings, "CLEVER (estimate)") / exact)
    assert findings.table["Exact"]["CLEVER over it"] == pytest.approx(ratio) and 0.2 < ratio < 1.01


@pytest.mark.parametrize("shape", [1.5, 3, 5])
def test_the_weibull_fit_is_scipy_s(shape):
    maxima = 7 - stats.weibull_min.rvs(shape, scale=2, size=300, random_state=0)
    _, location, _ = stats.weibull_min.fit(-maxima, shape, loc=-7.2, scale=2)
    assert float(upper_end(torch.tensor(maxima))) == pytest.approx(-location, abs=0.04)


def test_the_weibull_fit_stays_finite_on_constant_and_unbounded_values():
    unbounded = torch.tensor(stats.pareto.rvs(2, size=50, random_state=0))
    ends = upper_end(torch.stack([torch.full_like(unbounded, 3), unbounded]))
    assert ends.tolist() == pytest.approx([3, float(2 * unbounded.max() - unbounded.min())])


def test_aligned_directions_are_orthogonal_and_lean_equally():
    generator = torch.Generator().manual_seed(0)
    gradient, noise = torch.randn(70, generator=generator), torch.randn(20, 70, generator=generator)
    sets = aligned_in_l2(gradient, noise)
    assert [len(rows) for rows in sets] == [1, 2, 3, 4, 6, 8, 11, 16, 20]
    for rows in sets:
        assert torch.allclose(rows @ rows.T, torch.eye(len(rows)), atol=1e-5)
        assert torch.allclose(rows @ gradient, gradient.norm() / math.sqrt(len(rows)), atol=1e-4)
    for k, rows in zip((1, 4, 16), aligned_in_linf(gradient.sign(), noise), strict=True):
        used = 70 // k * k
        assert torch.equal(rows @ rows.T, used * torch.eye(k)) and rows.abs().max() == 1
        assert (rows @ gradient.sign()).tolist() == [used / math.sqrt(k)] * k


def test_the_subspace_has_the_square_of_budget_over_distance():
    opposed = toy.net().requires_grad_(False)
    opposed[1].bias[1] += 100
    findings = feint.study(Subspace(L2(0.2), directions=16), NET, (X, Y), others={"same": NET, "fixed": opposed})
    room = (0.2 * NORMAL.norm() / LEAD[RIGHT]) ** 2
    expected = [max(k for k in (0, 1, 2, 3, 4, 6, 8, 11, 16) if k < most) for most in room.tolist()]
    assert column(findings, "Sequential").tolist() == column(findings, "same").tolist() == expected
    assert (findings.table["fixed"]["Most"], findings.table["fixed"]["Samples"]) == (0, int(Y[RIGHT].sum()))


def test_the_map_is_cut_by_the_plane():
    x, y = X[RIGHT][:5], Y[RIGHT][:5]
    _, clean, distance, towards, across, _, alignment = feint.study(Map(L2(0.2), cells=10), NET, (x, y)).table.rows[0]
    distances = LEAD[RIGHT][:5] / NORMAL.norm()
    assert (clean, across, distance) == pytest.approx((1, 1, float(distances.median())), rel=0.01)
    assert towards == pytest.approx(float((torch.linspace(0, 0.2, 11) < distances[:, None]).double().mean()), abs=0.02)
    cosines = [np.corrcoef(row.flatten(), NORMAL * (2 * label - 1))[0, 1] for row, label in zip(x, y, strict=True)]
    assert alignment == pytest.approx(np.mean(cosines), abs=1e-4)
