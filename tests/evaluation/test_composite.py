"""`evaluate`, stored runs and the command line under threats that are not norm balls."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from torch import nn

import feint
from feint import BlindSpot, Camera, Flow, InputError, Linf, Patch, Physical, Rotation, Union, demo
from feint.attacks import EOT, PGD, SpatialGrid
from feint.cli import main
from feint.core.random import Random
from feint.evaluation.composite.reach import Reach

MODEL = demo.robust_model()
X, Y = (part[:24] for part in demo.digits())


def held(result):
    return np.isin(result.status, ("unbroken", "certified"))


def survivors(threat, model=MODEL, data=(X, Y), **options):
    return held(feint.evaluate(model, data, threat, **{"effort": "quick"} | options))


def linear(channels=1):
    """Two classes, with margins that a small change does not always cross, and each pixel's worth to an attack."""
    net = toy.net(channels=channels)
    x = toy.samples(40, net, channels)[0]
    with torch.no_grad():
        scores, weight = net(x), net[1].weight
    y = scores.argmax(1)
    return net, x, y, (scores[:, 0] - scores[:, 1]).abs(), (weight[1 - y] - weight[y]).view(x.shape).detach()


@pytest.mark.parametrize("form", ["gradients", "scores", "channels last"])
def test_patches_reach_the_closed_form(form):
    net, x, y, lead, slope = linear(3)
    worth = torch.maximum(slope * (1 - x), -slope * x).sum(1)
    reach = (worth[..., 1:] + worth[..., :-1]).flatten(1).amax(1)
    # Move the boundary away, so that about half of the samples hold.
    room = (reach - lead)[y == 0].sort().values
    offset = float(room[len(room) // 2 - 1 :][:2].mean())
    net[1].bias.data[0] += offset
    x, y, expected = x[y == 0], y[y == 0], (lead + offset > reach)[y == 0]
    weight, bias = (part.detach().numpy() for part in net[1].parameters())
    models = {
        "gradients": net,
        "scores": lambda x: np.array(x.tolist()).reshape(len(x), -1) @ weight.T + bias,
        "channels last": lambda x: net(x.reshape(len(x), 6, 6, 3).permute(0, 3, 1, 2)) + 0 * x[:, 5, 5, 2:],
    }
    data = (x.permute(0, 2, 3, 1) if form == "channels last" else x), y
    assert survivors(Patch((1, 2)), models[form], data, effort="standard").tolist() == expected.tolist()
    assert expected.any() and not expected.all()


@pytest.mark.parametrize(("ball", "eps", "dual"), [(Linf, 0.1, 1), (feint.L2, 0.24, 2)])
def test_a_masked_ball_reaches_the_closed_form(ball, eps, dual, tmp_path):
    net, x, y, lead, slope = linear()
    mask = torch.arange(6) < 2
    threat, expected = ball(eps, mask=mask), lead > eps * (slope * mask).flatten(1).norm(dual, dim=1)
    for result in (
        feint.evaluate(net, (x, y), threat, effort="quick", out=tmp_path),
        feint.attack(net, (x, y), threat, feint.attacks.DeepFool(overshoot=0)),
    ):
        assert held(result).tolist() == expected.tolist() and 0 < expected.sum() < 40
        assert torch.equal(result.adversarial[..., 2:], x[..., 2:])
    assert feint.check(tmp_path, net, (x, y)).passed


def test_a_posed_patch_breaks_all_that_it_does_square_on_and_more():
    net, x, y, *_ = linear()
    net[1].bias.data[0] += 2.5
    data = x[y == 0], y[y == 0]
    square_on, posed = (survivors(patch, net, data) for patch in (Patch((1, 2)), Patch((1, 2), degrees=90, zoom=0.5)))
    assert not (posed & ~square_on).any() and posed.sum() < square_on.sum() < len(posed)


def test_a_blind_spot_is_searched_where_a_detector_rejects_its_centre():
    def net(x):
        dull = 0.15 - (x[:, 1] - 0.5).abs()
        return torch.stack([x[:, 0] - 0.5, 0.5 - x[:, 0], 50 * dull], 1)

    data = torch.tensor([[0.6, 0.7], [0.9, 0.7]]), [0, 0]
    result = feint.evaluate(feint.Model(net, reject=True), data, BlindSpot(Linf(0.1), 0.5), effort="quick")
    assert result.status.tolist() == ["broken", "unbroken"]


@pytest.mark.parametrize(
    "threat", [Rotation(2, 0.05), Flow(0.1), Patch(1), Union(BlindSpot(Linf(0.02), 0.9), Linf(0.01))], ids=str
)
def test_a_defense_that_changes_nothing_changes_no_figure(threat):
    net, x, y, *_ = linear()
    bare, defended = (survivors(threat, net, (x, y), defenses=given) for given in ([], ["bitdepth:16"]))
    assert defended.tolist() == bare.tolist() and 0 < bare.sum() < 40


def test_grey_flows_reach_the_closed_form():
    net, x, y, lead, slope = linear()
    region = Reach(1, Flow(0.15)).region(x, (0, 1))
    expected = lead > torch.maximum(slope * (region.high - x), slope * (region.low - x)).sum((1, 2, 3))
    assert survivors(Flow(0.15), net, (x, y)).tolist() == expected.tolist() and 0 < expected.sum() < 40


def test_colour_flows_reach_the_closed_form():
    net, x, y, lead, slope = linear(3)
    moves = torch.cartesian_prod(*[torch.linspace(-1, 1, 3)] * 2)
    images = torch.stack([Flow(0.1).render(x, move.repeat_interleave(36).expand(40, -1), (0, 1)) for move in moves])
    expected = lead > ((images - x) * slope).sum(2).amax(0).sum((1, 2))
    assert survivors(Flow(0.1), net, (x, y)).tolist() == expected.tolist() and 0 < expected.sum() < 40


def test_rotations_and_flows_break_a_model_that_holds_in_linf():
    assert survivors(Linf(demo.EPS)).mean() > 0.6
    assert survivors(Rotation()).mean() < 0.2 and survivors(Flow(1)).mean() < 0.2


def test_the_rotation_search_finds_what_lies_between_the_points_of_the_grid():
    x = torch.zeros(1, 1, 15, 15)
    x[..., 3:12, 7] = x[..., 3, 7:11] = 1
    needle = Rotation().render(x, torch.tensor([[0.37, 0.23, -0.71]]), (0, 1))

    def net(x):
        return torch.stack([(x - needle).square().sum((1, 2, 3)), torch.full((len(x),), 0.2)], 1)

    data = x, torch.tensor([0])
    assert feint.attack(net, data, Rotation(), SpatialGrid()).robust_accuracy == 1
    assert not survivors(Rotation(), net, data, effort="standard").any()


def test_a_blind_spot_lowers_robust_accuracy_and_not_clean_accuracy():
    spot = BlindSpot(Linf(demo.EPS), 0.8, 0.05)
    result = feint.evaluate(MODEL, (X, Y), spot, effort="quick")
    moved = 0.8 * (X - 0.5) + 0.55
    assert (
        result.robust_accuracy < survivors(spot.ball).mean() - 0.2
        and (MODEL(moved).argmax(1) == Y).float().mean() > 0.9
    )
    assert (result.adversarial - moved)[result.status == "broken"].abs().max() <= demo.EPS + 1e-6
    assert feint.attack(MODEL, (X, Y), spot, PGD(10)).robust_accuracy < result.robust_accuracy + 0.2


def test_a_union_is_the_worst_case_for_each_sample():
    (net, *data), members = linear()[:3], (Linf(0.02), Rotation(6, 0.1), Flow(0.08), Patch(1, at=(2, 2)))
    alone = np.stack([survivors(member, net, tuple(data)) for member in members])
    assert survivors(Union(*members), net, tuple(data)).tolist() == alone.all(0).tolist()
    assert 0 < alone.all(0).sum() < alone.sum(1).min()


def test_eot_survives_held_out_photographs_where_pgd_does_not():
    net, threat, data = demo.plain_model(), Linf(0.15), (X[:12], Y[:12])

    def photographed(x):
        photos = Camera()(x.repeat(100, 1, 1, 1), Random(np.arange(1200) + 7, x.device))
        return float((net(photos).argmax(1) == Y[:12].repeat(100)).float().mean())

    digital, physical = feint.attack(net, data, threat, PGD()), feint.attack(net, data, Physical(threat), EOT(15))
    assert photographed(physical.adversarial) < photographed(digital.adversarial) - 0.2
    assert physical.robust_accuracy == pytest.approx(photographed(physical.adversarial), abs=0.05)
    assert (physical.adversarial - X[:12]).abs().max() <= 0.15


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.02 * torch.randn_like(x))


@pytest.mark.parametrize("threat", [Rotation(), Flow(1.5), Patch(8)], ids=str)
@pytest.mark.parametrize("form", ["labels", "masked", "random"])
def test_models_that_hide_their_gradients_fall_too(threat, form):
    net = demo.plain_model()
    models = {
        "labels": lambda x: np.array(net(torch.tensor(np.array(x.tolist())).float()).argmax(1).tolist()),
        "masked": lambda x: (1000 * net((255 * x).round() / 255)).softmax(1),
        "random": Noisy(net),
    }
    assert feint.evaluate(models[form], (X[:4], Y[:4]), threat, effort="quick").robust_accuracy <= 0.25


@pytest.mark.parametrize("threat", [Rotation(), Flow(1), Patch(3)], ids=str)
def test_nan_within_the_threat_is_an_error(threat):
    x = torch.rand(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))

    def net(inputs):
        far = torch.cdist(inputs.flatten(1), x.flatten(1)).amin(1, keepdim=True) > 1.3
        return (torch.tensor([99.0, 0]) + inputs.flatten(1)[:, :2]).masked_fill(far, torch.nan)

    assert (feint.evaluate(net, (x, torch.zeros(4).long()), threat, effort="quick").status == "error").all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: feint.evaluate(nn.Linear(4, 2), (torch.rand(4, 4), [0, 1, 0, 1]), Rotation()), "works on images"),
        (lambda: feint.evaluate(nn.Linear(4, 2), (torch.rand(4, 4), [0, 1, 0, 1]), Physical(Linf(0.1))), "on images"),
        (lambda: feint.evaluate(MODEL, (X, Y), Patch(5, at=(25, 0))), "does not fit"),
        (lambda: feint.evaluate(MODEL, (X, Y), Linf(0.1, mask=[1, 0])), "does not fit"),
        (lambda: feint.evaluate(MODEL, (X, Y), BlindSpot(Linf(8))), "8/255"),
        (lambda: feint.evaluate(MODEL, (X, Y), [Flow(1), Flow(2)]), "Union"),
        (lambda: feint.evaluate(MODEL, (X, Y), Flow(), suite="autoattack"), "A suite"),
        (lambda: feint.attack(MODEL, (X, Y), Rotation(), PGD()), "fit: SpatialGrid, SpatialSearch"),
        (lambda: feint.attack(MODEL, (X, Y), Linf(0.1), SpatialGrid()), "works in Rotation"),
    ],
)
def test_what_cannot_work_is_refused(call, words):
    with pytest.raises(InputError, match=words):
        call()


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path, 20)
    return lambda line: (main(shlex.split(line)), capfd.readouterr().out)


@pytest.mark.parametrize(
    "job",
    [
        "evaluate --effort quick --eps 2/255 --threat rotation:2,0.05 --threat flow:0.15 --threat patch:1x1",
        "evaluate --effort quick --eps 2/255 --threat blindspot:0.7,0.1",
        "attack --method spatial-grid --threat rotation:10,0.5",
        "attack --method pgd --eps 4/255 --threat blindspot:0.7,0.1",
        "attack --method patch-pgd --restarts 2 --threat patch:2,zoom=0.2 --threat physical:degrees=3",
    ],
)
def test_a_stored_run_loads_repeats_and_holds_up(run, job):
    verb, options = job.split(" ", 1)
    line = f"{verb} model.py:net data.npz {options} --out run --json"
    status, out = run(line)
    figures, result = json.loads(out), feint.load("run")
    assert status == 0 and figures["robust_accuracy"] == result.robust_accuracy < result.clean_accuracy
    assert all(result.rows.change[result.status == "broken"]) and "change" in Path("run/samples.csv").read_text()
    assert result.rows.change[result.gallery[0].row] in Path("run/report.html").read_text()
    assert Path("run/images").exists() == (verb == "attack") and feint.check("run", trust_code=True).passed

    Path("run/shards/00000.npz").unlink()
    assert run(line)[0] == run(figures["command"].removeprefix("feint "))[0] == 0
    assert torch.equal(feint.load("run").adversarial, feint.load("run-again").adversarial)
    assert not feint.compare("run", "run-again").worse

    examples = np.load("run/adversarial.npy", mmap_mode="r+")
    examples[result.status == "broken", 0, ::5, ::5] = 1
    examples.flush()
    assert not {finding.name: finding.holds for finding in feint.check("run", trust_code=True).findings}["Examples"]


def test_runs_under_other_limits_are_not_compared(run):
    for degrees in (5, 6):
        run(f"attack model.py:net data.npz --method spatialgrid --threat rotation:{degrees} --out {degrees}")
    with pytest.raises(InputError, match="different threats"):
        feint.compare("5", "6")
    assert run("attack model.py:net data.npz --method spatialgrid --threat rotation:5 --out 6")[0] == 2
