"""Randomized smoothing against linear models, whose smoothed classifier is the model itself."""

import csv
import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from scipy import stats

import feint
from feint.cli import main
from feint.core import radii
from feint.core.oracle import Oracle
from feint.proofs.smoothing import Ballot, Smoothing

SIGMA = 0.2


def distances(x, y):
    """Signed, in L2, to the toy model's boundary."""
    net = toy.net().requires_grad_(False)
    scores, weight = net(x), net[1].weight
    return ((scores[:, 1] - scores[:, 0]) * (2 * y - 1) / (weight[1] - weight[0]).norm()).numpy()


def tossed(smoothing, true, wanted):
    """The radii that it certifies from votes that are worth the `true` ones, and the draws that it takes."""
    generator, shares, asked = np.random.default_rng(0), stats.norm.cdf(true), []

    def votes(rows, draws):
        asked.append(len(rows) * draws)
        return generator.multinomial(draws, np.stack([shares[rows], 1 - shares[rows]], 1))

    return smoothing.certify(votes, len(true), np.zeros(len(true), int), wanted)[1], sum(asked)


def test_the_radius_approaches_the_true_one():
    x, y = toy.samples(30)
    true = distances(x, y)
    gaps = []
    for draws in (500, 30_000):
        result = feint.certify(toy.net(), (x, y), feint.L2(), sigma=SIGMA, draws=draws)
        assert (result.rows.proved < true.clip(0)).all()
        gaps.append(np.mean(true.clip(0) - result.rows.proved.clip(0)))
    assert gaps[1] < min(gaps[0] / 4, 0.01)
    assert (result.status[true < 0] == "misclassified").all() and (result.status[true > 0.06] == "certified").all()
    assert result.median_radius == pytest.approx(np.median(true.clip(0)), abs=0.01)
    assert [point.accuracy for point in result.curve] == [result.certified_at(point.eps) for point in result.curve]


@pytest.mark.parametrize("wanted", [[], [0.999], [0.5, 0.999]], ids=str)
def test_the_radius_is_too_large_no_more_often_than_alpha(wanted):
    found, _ = tossed(Smoothing(1, 3000, 0.1), np.ones(10_000), wanted)
    assert 0.02 < (found > 1).mean() < 0.1 + 3 * np.sqrt(0.09 / 10_000)


def test_samples_that_share_noise_do_not_fail_together():
    net, x = toy.net(), toy.samples()[0][:1].expand(600, -1, -1, -1)
    y = net(x).argmax(1)
    true = distances(x, y)[0]
    result = feint.certify(net, (x, y), feint.L2(), sigma=float(true), draws=300, alpha=0.1)
    assert 0.03 < (result.rows.proved > true).mean() < 0.15


def coin(x):
    """Class 0 with a chance of 0.7, tossed once for the whole batch."""
    return torch.tensor([1.0, 0] if torch.rand(()) < 0.7 else [0, 1.0]).expand(len(x), 2)


def test_one_random_choice_for_a_whole_batch_is_not_many_votes():
    result = feint.certify(coin, (torch.rand(8, 4), torch.zeros(8).long()), feint.L2(), sigma=1, draws=600)
    assert ((result.rows.proved > 0.15) & (result.rows.proved < stats.norm.ppf(0.7))).all()
    torch.manual_seed(0)
    shares = feint.Smoothed(coin, 1, 256)(torch.rand(1, 4)).exp()
    assert shares[0, 0] == pytest.approx(0.7, abs=0.1)


def test_a_random_model_does_not_repeat_the_noise_of_the_test():
    def noisy(x):
        lead = x[:, :1] + torch.randn_like(x)[:, :1] - 0.5
        return torch.cat([lead, -lead], 1)

    data = torch.ones(1, 16), torch.zeros(1).long()
    for seed in range(3):
        radius = feint.certify(noisy, data, feint.L2(), sigma=1, draws=1000, seed=seed).rows.proved[0]
        assert 0.1 < radius < 0.5 / np.sqrt(2)


def tenths(x):
    return (10 * x[:, 0]).floor().clamp(0, 9).long()


def test_labels_that_the_first_samples_lack_are_not_taken_for_one_class():
    x = torch.cat([torch.full((100, 1), 0.15), torch.full((1, 1), 0.75)])
    result = feint.certify(tenths, x, feint.L2(0.06), sigma=0.04, draws=500)
    assert result.counts["certified"] == 0
    service = feint.Smoothed(tenths, 0.001, 100, classes=10)
    assert [int(service(row[None]).argmax()) for row in x[-2:]] == [1, 7]
    with pytest.raises(feint.InputError, match="classes=10"):
        feint.Smoothed(tenths, 0.001)(x)


def test_the_module_runs_in_evaluation_mode_and_abstains_where_the_model_rejects():
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(3)).train()
    scores = feint.Smoothed(feint.Model(net, reject=True), 0.01, 100)(torch.eye(3))
    assert scores.argmax(1).tolist() == [0, 1, 2] and scores.shape == (3, 3) and not scores.requires_grad
    assert net.training and not net[0].running_mean.any()


def test_a_large_alpha_takes_at_most_twice_the_draws():
    assert tossed(Smoothing(1, 1000, 0.499), np.ones(50), [1.0])[1] <= 50 * (2000 + 100)


def test_one_radius_takes_a_tenth_of_the_draws_and_certifies_as_much():
    true = np.linspace(0, 3, 6000)
    (fixed, all_draws), (sequential, fewer) = (tossed(Smoothing(1), true, wanted) for wanted in ([], [1.0]))
    assert (sequential > 1).sum() >= (fixed > 1).sum() - 5 and fewer < all_draws / 10


def test_the_older_radii_are_smaller_and_match_a_search_of_their_formulas():
    for share in (0.51, 0.7, 0.9, 0.999, 0.99993):
        order, rest = 1 + np.geomspace(1e-3, 30, 20_000), 1 - share
        mean = ((share ** (1 - order) + rest ** (1 - order)) / 2) ** (1 / (1 - order))
        assert radii.renyi(share) == pytest.approx(np.sqrt(-2 / order * np.log(2 * mean)).max(), rel=1e-3)
        beta = np.linspace(0, min(1, np.log(share / rest) / 2), 20_000)[1:-1]
        best = beta / np.sqrt(2 * np.log(1.25 * (1 + np.exp(beta)) / (share - np.exp(2 * beta) * rest)))
        assert radii.pixel_dp(share) == pytest.approx(best.max(), rel=1e-3)
        assert 0 < radii.pixel_dp(share) < radii.renyi(share) < radii.cohen(share)
    assert radii.renyi(0.5) == radii.pixel_dp(0.5) == radii.cohen(0.5) == 0


@pytest.mark.parametrize(("ball", "scale"), [(feint.L2, 1), (feint.Linf, 6)])
def test_budgets_on_a_model_that_gives_only_labels(ball, scale):
    x, y = toy.samples(40)
    net, true = toy.net().requires_grad_(False), distances(x, y)
    threats = [ball(0.05 / scale), ball(0.15 / scale)]
    result = feint.certify(lambda x: net(x).argmax(1).numpy(), (x, y), threats, sigma=SIGMA, draws=20_000)
    for column, eps in zip(result.rows.robust.T, (0.05, 0.15), strict=True):
        assert column[true > eps + 0.03].all() and not column[true < eps].any()
    assert result.robust_accuracy == result.certified_accuracy > 0
    assert result.confidence == 0.999 and "statistical" in str(result) and "Robust accuracy" not in str(result)
    assert result.cost.forward < 40 * 20_000 / 2


def test_it_abstains_on_the_boundary_and_errors_are_not_robust():
    x, y = toy.samples(60)
    far = distances(x, y).argsort()[-6:]
    x, y = x[far], y[far]
    x[0] = 0.5
    result = feint.certify(toy.net(), x, feint.L2(0.01), sigma=SIGMA, draws=2000)
    assert result.rejected == 1 and result.status[0] == "misclassified" and "Abstained" in str(result)
    x[:, 0, 0, 0], x[1, 0, 0, 0] = 0.3, 0.85
    result = feint.certify(toy.Faulty(), (x, y), feint.L2(0.01), sigma=0.05, draws=2000)
    assert (result.status == "error").tolist() == [False, True, False, False, False, False]
    assert result.rows.robust[1] == 0 and result.rows.proved[1] < 0


def test_the_module_answers_as_the_certificates_say_and_can_be_attacked():
    torch.manual_seed(0)
    x, y = toy.samples(20)
    true, smoothed = distances(x, y), feint.Smoothed(toy.net(), SIGMA, 400)
    answers = smoothed(torch.cat([x, torch.full_like(x[:1], 0.5)])).argmax(1)
    assert (answers[:-1] == y)[true > 0.07].all() and answers[-1] == 2
    smoothed = feint.Smoothed(toy.net(), SIGMA, 30, 0.05)
    result = feint.attack(smoothed, (x, y), feint.L2(0.5), feint.attacks.PGD(steps=5))
    assert (result.status[(true > 0.15) & (true < 0.3)] == "broken").all() and result.counts["broken"]


@pytest.mark.parametrize(
    ("threat", "options", "message"),
    [
        (feint.L2(0.1), {"method": "smoothing"}, "needs sigma"),
        (feint.L2(0.1), {"sigma": -1}, "needs sigma"),
        (feint.L2(0.1), {"sigma": 1, "alpha": 0.999}, "chance"),
        (feint.L2(0.1), {"sigma": 1, "draws": 5}, "from 10 to"),
        (feint.L2(0.1), {"sigma": 1, "method": "crown"}, "for smoothing"),
        (feint.L2(0.5), {"sigma": 0.25, "draws": 100}, "301 draws"),
        (feint.L2(2), {"sigma": 0.1}, "larger sigma"),
        (feint.L0(2), {"sigma": 1}, "L2 or Linf"),
    ],
)
def test_refusals(threat, options, message):
    with pytest.raises(feint.InputError, match=message):
        feint.certify(toy.net(), toy.samples(), threat, **options)


def test_the_command_stores_a_run_that_repeats_and_stays_apart(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path, 20)
    job = ["certify", "model.py:net", "data.npz", "--json"]
    assert main([*job, "--sigma", "0.2", "--draws", "1000", "--out", "radii"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["norm"], figures["confidence"]) == ("L2", 0.999) and figures["median_radius"] > 0
    assert main([*shlex.split(figures["command"])[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["certified_curve"] == figures["certified_curve"]
    rows = [row for row in csv.DictReader((tmp_path / "radii/samples.csv").open()) if row["status"] == "certified"]
    assert all(float(row["proved_pixeldp"]) < float(row["proved_renyi"]) < float(row["proved"]) for row in rows)
    page = (tmp_path / "radii/report.html").read_text()
    assert rows and "99.9% confidence" in page and "Examples found" not in page

    job += ["--norm", "l2", "--eps", "0.1"]
    assert main([*job, "--sigma", "0.2", "--draws", "1000", "--out", "votes"]) == main([*job, "--out", "proofs"]) == 0
    assert feint.load("proofs").confidence is None
    with pytest.raises(feint.InputError, match="one kind"):
        feint.compare("votes", "proofs")
    with pytest.raises(feint.InputError, match="no examples"):
        feint.check("votes")


def test_the_original_model_decides_close_votes():
    x = torch.zeros(1, 1)
    model = feint.Model(lambda x: torch.cat([x, x + 1e-3], 1)).bind(x)
    original = Oracle.exact(model)
    optimized = replace(original, forward=lambda x: model(x).flip(1), tolerance=2e-3)
    ballot = Ballot(optimized, x, np.zeros(1, int), 0.25, lambda *_: None, random=False, original=original)
    assert ballot.votes(np.arange(1), 50).tolist() == [[0, 50]]
