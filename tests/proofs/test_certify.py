"""`certify` and `evaluate` from end to end, against closed forms and a fine grid."""

import json

import numpy as np
import pytest
import torch
import toy
from proofs import zoo
from torch import nn

import feint
from feint.cli import main
from feint.evaluation.evaluator import Evaluator
from feint.evaluation.prover import LADDERS
from feint.proofs.certifier import Certifier

EPS = 0.03


@pytest.fixture
def no_attacks(monkeypatch):
    """So that only the proofs can break a sample."""
    monkeypatch.setattr(Evaluator, "_search", lambda *arguments: [])


def plane(count=6):
    """A network of two inputs, samples with its own labels, and their distances to the other labels on a grid."""
    net, x = zoo.perceptron(2, 10, 8, 3, seed=3), zoo.inputs(count, 2, seed=4) / 2 + 0.25
    with torch.no_grad():
        net[-1].bias -= net(zoo.inputs(64, 2)).mean(0)
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, 501)] * 2)
        y, others = net(x).argmax(1), net(grid).argmax(1)

    def distances(power):
        return torch.cdist(x, grid, p=power).masked_fill(others == y[:, None], torch.inf).amin(1).numpy()

    return net, (x, y), distances


@pytest.mark.parametrize("method", [name for name in LADDERS if name != "lipschitz"])
def test_a_linear_model_is_decided_exactly(method):
    x, y = toy.samples(24)
    result = feint.certify(toy.net(), (x, y), feint.Linf(EPS), method=method, effort="quick")
    assert ((result.status == "certified") == toy.robust(x, y, EPS)).all()
    assert 0 < result.certified_accuracy == result.robust_accuracy < result.clean_accuracy


def test_evaluate_certifies_what_comes_cheaply_at_each_budget():
    x, y = toy.samples(40)
    result = feint.evaluate(toy.net(), (x, y), [feint.Linf(eps) for eps in (0, 0.01, EPS)], effort="quick")
    for eps in (0, 0.01, EPS):
        assert result.certified_at(eps) == toy.robust(x, y, eps).mean() == result.accuracy_at(eps)


def test_a_union_and_a_mask_are_certified_as_what_they_allow():
    net, (x, y), mask = toy.net(), toy.samples(40), torch.arange(6) < 2
    slopes, lead = net[1].weight.diff(dim=0).view(6, 6), net(x).diff()[:, 0] * (2 * y - 1)
    union = feint.Union(feint.Linf(0.1, mask=mask), feint.L2(0.12))
    result = feint.certify(net, (x, y), union, effort="quick")
    reach = max(0.1 * slopes[:, :2].abs().sum(), 0.12 * slopes.norm())
    assert ((result.status == "certified") == (lead > reach).numpy()).all()


@pytest.mark.parametrize(("threat", "dual"), [(feint.Linf(), 1), (feint.L2(), 2)], ids=["Linf", "L2"])
def test_radii_on_a_linear_model_are_the_distances(threat, dual):
    net, (x, y) = toy.net(), toy.samples(12)
    exact = (net(x).diff()[:, 0] * (2 * y - 1) / net[1].weight.diff(dim=0).norm(dual)).detach().numpy()
    rows, right = feint.certify(net, (x, y), threat, effort="quick").rows, exact > 0
    assert (rows.proved[~right] == -np.inf).all()
    assert (rows.proved[right] < exact[right]).all()
    near = right & (exact < (0.25 if dual == 1 else 0.5))  # further out, the limits of the inputs count
    np.testing.assert_allclose(rows.proved[near], exact[near], rtol=0.01)
    assert rows.exact[near].all()


@pytest.mark.parametrize(("threat", "power"), [(feint.Linf(), np.inf), (feint.L1(), 1)], ids=["Linf", "L1"])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_milp_finds_the_distances_of_a_grid(threat, power, scale, no_attacks):
    net, (x, y), distances = plane(3)
    scaled = zoo.Lambda(lambda x, net: scale * net(x), net)
    result = feint.certify(scaled, (x, y), threat, method="milp")
    rows, grid = result.rows, distances(power)
    assert ((grid - 0.005 < rows.proved) & (rows.proved < grid)).all()
    assert (rows.distance < rows.proved + 1e-3).all()
    assert (rows.method == "milp").all() and np.isinf(rows.attacked).all()
    assert (net(result.adversarial).argmax(1) != y).all()


def test_radii_lie_in_order():
    net, data, _ = plane(4)
    crown, slopes, branching, milp = (
        feint.certify(net, data, feint.Linf(), method=method, prove=prove, effort="quick", shards=4).rows
        for method, prove in (("crown", None), ("alpha-crown", None), ("crown", 60), ("milp", None))
    )
    assert ((crown.proved > 0) & (crown.proved <= slopes.proved) & (slopes.proved < milp.distance)).all()
    assert (milp.distance <= milp.attacked).all() and (milp.attacked == crown.distance).all()
    assert milp.exact.all() and not crown.exact.all()
    np.testing.assert_allclose(branching.proved, milp.proved, rtol=0.01)


@pytest.mark.parametrize(
    ("threat", "power", "method"),
    [(feint.Linf, np.inf, None), (feint.Linf, np.inf, "milp"), (feint.L2, 2, None), (feint.L1, 1, "milp")],
)
def test_time_closes_the_gap_and_counterexamples_count_as_breaks(threat, power, method, no_attacks):
    net, (x, y), distances = plane()
    grid = np.sort(distances(power))
    widest = np.diff(grid)[1:].argmax() + 1
    eps = grid[widest : widest + 2].mean()
    job = feint.evaluate if method is None else lambda *given, prove: feint.certify(*given, method=method, prove=prove)
    result = job(net, (x, y), threat(eps), prove=60)
    assert (result.status == np.where(distances(power) > eps, "certified", "broken")).all()
    assert set(result.broken_by) == {method or "branching"}
    assert ((net(result.adversarial).argmax(1) != y).numpy() == (result.status == "broken")).all()


def test_a_program_out_of_time_leaves_the_radius_of_the_bounds():
    net, data, _ = plane(2)
    hurried = feint.certify(net, data, feint.Linf(), method="milp", prove=1e-9, effort="quick")
    assert (hurried.rows.proved == feint.certify(net, data, feint.Linf(), effort="quick").rows.proved).all()


def test_a_tie_is_never_certified():
    net = zoo.Lambda(lambda x: torch.stack([x.sum(1), x.sum(1)], 1))
    result = feint.certify(net, (zoo.inputs(2, 3), torch.zeros(2).long()), feint.Linf(0.1), effort="quick")
    assert result.clean_accuracy == 1 and result.certified_accuracy == 0


def test_a_false_certificate_raises(monkeypatch):
    monkeypatch.setattr(Certifier, "holds", lambda self, threat, x, labels, method: labels >= 0)
    with pytest.raises(RuntimeError, match="both certified and broken"):
        feint.evaluate(toy.net(), toy.samples(24), feint.Linf(EPS), effort="quick")


def test_files_and_models_in_train_mode_get_the_same_certificates(tmp_path, capsys):
    net, x = zoo.network("batch norm"), zoo.inputs(12, *zoo.SHAPE)
    with torch.no_grad():
        net[-1].bias -= net(x).mean(0)
        y = net(x).argmax(1)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    file = zoo.export(net, tmp_path / "net.onnx", *zoo.SHAPE)
    result = feint.certify(net.train(), (x, y), feint.Linf(0.02), method="crown", effort="quick")
    assert net.training and 0 < result.certified_accuracy < 1
    words = f"certify {file} {tmp_path / 'data.npz'} --eps 0.02 --method crown --effort quick --json --fail-under 1"
    assert main([*words.split(), "--out", str(tmp_path / "run")]) == 1
    assert json.loads(capsys.readouterr().out)["certified_accuracy"] == result.certified_accuracy
    assert ((feint.load(tmp_path / "run").status == "certified") == (result.status == "certified")).all()


def test_an_unknown_operation_stops_certify_and_only_adds_a_note_to_evaluate():
    net, data = nn.Sequential(toy.net(), nn.GELU()), toy.samples(4)
    with pytest.raises(feint.InputError, match=r"layer '1' \(GELU\) uses the operation gelu.*smoothing"):
        feint.certify(net, data, feint.Linf(EPS))
    result = feint.evaluate(net, data, feint.Linf(EPS), prove=1, effort="quick")
    assert result.certified_accuracy == 0 and any("gelu" in note for note in result.notes)


@pytest.mark.parametrize(
    ("threat", "options", "words"),
    [
        (feint.L0(2), {}, "Linf, L2 or L1"),
        (feint.Linf(EPS), {"method": "magic"}, "The method is one of"),
        (feint.Linf(EPS), {"prove": float("nan")}, "seconds"),
        (feint.L2(), {"method": "milp"}, "cannot hold a ball in L2"),
        (feint.Linf(), {"method": "milp"}, "piecewise linear.*Tanh"),
    ],
)
def test_what_cannot_be_proved_is_refused(threat, options, words):
    with pytest.raises(feint.InputError, match=words):
        feint.certify(nn.Sequential(toy.net(), nn.Tanh()), toy.samples(4), threat, **options)
