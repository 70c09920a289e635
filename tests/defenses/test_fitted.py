"""The defenses that learn: what they all promise, and what each must show."""

import copy
import json
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from torch import nn

import feint
from feint import defenses, demo
from feint.cli import main
from feint.core.goal import Goal
from feint.core.saved import Saved
from feint.defenses.fitted.layers import hidden_layers, pooled

THREAT = feint.Linf(0.3)
DENOISERS = ("autoencoder:width=8", "guideddenoiser:width=4", "guideddenoiser:stages=2,width=4")
GENERATORS = ("defensegan:latent=6,steps=12,width=64", "analysisbysynthesis:steps=5,width=32")
DETECTORS = (
    *("magnet:width=4", "activationdetector:width=4", "labelrestorer:width=4"),
    *("kerneldensity", "lid", "pca", "featuresqueezing:bits=1"),
)
ALL = (*DENOISERS, *GENERATORS, *DETECTORS)
EPOCHS = {DENOISERS[0]: 2, **dict.fromkeys(GENERATORS, 8)}


@cache
def digits(split):
    """The demo's digits at half their size, which makes every fit several times cheaper."""
    x, y = demo.digits(split)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return nn.functional.avg_pool2d(x, 2)[order], y[order]


@cache
def classifier():
    x, y = digits("train")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(
            nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(392, 24), nn.ReLU(), nn.Linear(24, 10)
        )
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        for rows in torch.randint(len(x), (250, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
    net.zero_grad()
    return net.eval()


@cache
def fitted(spec):
    defense = defenses.parse(spec)
    return defense.fit(classifier(), digits("train"), THREAT, epochs=EPOCHS.get(spec, 1))


@cache
def ignoring():
    """Examples of an attack that is written by hand and knows of no defense, with their labels."""
    x, y = (part[:200] for part in digits("test"))
    point = x.clone()
    for _ in range(10):
        loss = nn.functional.cross_entropy(classifier()(point.requires_grad_()), y)
        step = 0.075 * torch.autograd.grad(loss, point)[0].sign()
        point = (point.detach() + step).clamp(x - THREAT.eps, x + THREAT.eps).clamp(0, 1)
    return point, y


@torch.no_grad()
def share(model, x, answer):
    return float((model(x).argmax(1) == answer).float().mean())


@pytest.mark.parametrize("spec", ALL)
def test_it_keeps_clean_answers_and_hinders_an_attacker_who_ignores_it(spec):
    model = feint.defend(classifier(), fitted(spec))
    assert share(classifier(), *ignoring()) < 0.01
    assert share(model, *digits("test")) > 0.6
    assert share(model, *ignoring()) + share(model, ignoring()[0], 10) > (0.05 if spec in DENOISERS else 0.15)


@pytest.mark.parametrize("spec", ALL)
def test_evaluate_breaks_it(spec):
    x, y = (part[:12] for part in digits("test"))
    model = feint.defend(classifier(), fitted(spec))
    result = feint.evaluate(model, (x, y), THREAT, effort="quick")
    assert result.robust_accuracy <= (0.25 if spec in GENERATORS else 0)
    with torch.no_grad():
        answers = model(result.adversarial).argmax(1)
    broken = torch.from_numpy(result.status == "broken")
    assert broken.any() and ((answers != y) & (answers != 10))[broken].all()


@pytest.mark.parametrize("spec", ALL)
def test_it_answers_alike_from_a_file_in_any_batch_and_mode(spec, tmp_path):
    x = torch.cat([digits("test")[0][:4], ignoring()[0][:4]])
    expected = feint.defend(classifier(), fitted(spec))(x).detach()
    fitted(spec).save(tmp_path / "defense.safetensors")
    with torch.inference_mode():
        loaded = feint.defend(classifier(), tmp_path / "defense.safetensors")
        assert torch.equal(loaded(x), expected)
        assert torch.allclose(torch.cat([loaded(row) for row in x.split(1)]), expected, rtol=1e-3, atol=0.02)


@pytest.mark.parametrize("spec", ALL)
def test_it_keeps_its_precision_when_the_model_changes_type(spec):
    x, model = digits("test")[0][:4], feint.defend(classifier(), fitted(spec))
    assert torch.allclose(copy.deepcopy(model).double()(x.double()).float(), model(x), rtol=1e-3, atol=0.02)
    narrow = copy.deepcopy(fitted(spec)).half()
    assert torch.equal(feint.defend(classifier(), narrow)(x), model(x))
    assert all(tensor.is_meta for tensor in narrow.to("meta", torch.float16).state_dict().values())


def test_the_names_of_layers_are_not_read_as_numbers():
    assert defenses.parse("kerneldensity:layer=3.10").layer == "3.10"
    assert defenses.parse("guideddenoiser:layer=None").layer is None
    detector = defenses.parse("lid:0.10,1.10+2")
    assert (detector.false_positive_rate, detector.watch) == (0.1, ["1.10", "2"])


@pytest.mark.parametrize("spec", ALL)
def test_misuse_is_refused(spec, tmp_path):
    x, unfitted = digits("test")[0][:2], defenses.parse(spec)
    for use in (
        lambda: unfitted(x),
        lambda: unfitted.save(tmp_path / "d"),
        lambda: feint.defend(classifier(), spec)(x),
    ):
        with pytest.raises(feint.InputError, match="not been fitted"):
            use()
    with pytest.raises(feint.InputError, match=r"shaped \(1, 14, 14\), not \(1, 28, 28\)"):
        feint.evaluate(feint.defend(demo.plain_model(), fitted(spec)), demo.digits(), THREAT, limit=2)
    other = feint.defend(feint.Model(classifier(), mean=0.5, std=0.2), fitted(spec))
    if fitted(spec).any_model:
        assert other(x).isfinite().all()
    else:
        with pytest.raises(feint.InputError, match="another model"):
            other(x)


@pytest.mark.parametrize("spec", DETECTORS)
def test_a_detector_keeps_its_rate_and_its_score_does_not_saturate(spec):
    detector = fitted(spec)
    model, found = feint.defend(classifier(), detector), detector.calibration
    assert found.false_positive_rate == pytest.approx(0.05, abs=0.035)
    assert share(model, digits("test")[0], 10) == pytest.approx(0.05, abs=0.04)
    assert found.auc > 0.7 and found.roc[0] == [0, 0] and found.roc[-1] == [1, 1]
    x = torch.cat([digits("test")[0][:50], ignoring()[0][:50]]).requires_grad_()
    scores = detector.score(feint.defend(classifier()).classifier.see(x, detector))
    (gradient,) = torch.autograd.grad(scores.sum(), x)
    assert len(scores.unique()) > 95 and gradient.isfinite().all() and (gradient.flatten(1).norm(dim=1) > 1e-4).all()


def test_the_restorer_gives_back_labels_that_the_classifier_lost():
    model = feint.defend(classifier(), fitted("labelrestorer:width=4"))
    assert share(lambda x: model(x)[:, :-1], *ignoring()) > 0.2


@pytest.mark.parametrize("hidden", [lambda z: z.detach().numpy(), lambda z: (100 * z).sigmoid() - 0.5])
def test_a_users_detector_falls_though_its_score_hides_the_gradient(hidden):
    class Own(defenses.Detector):
        def score(self, seen):
            return hidden(fitted("pca").alarm(seen))

    result = feint.evaluate(feint.defend(classifier(), Own(0)), digits("test"), THREAT, limit=12, effort="quick")
    assert result.clean_accuracy > 0.5 and result.robust_accuracy == 0


def test_a_stack_rejects_what_any_member_does_and_falls_as_a_whole():
    stack, x = [fitted(spec) for spec in ("kerneldensity", "featuresqueezing:bits=1", "pca")], digits("test")[0][:200]
    model = feint.defend(classifier(), *stack)
    each = torch.stack([feint.defend(classifier(), detector)(x).argmax(1) == 10 for detector in stack])
    assert torch.equal(model(x).argmax(1) == 10, each.any(0))
    assert feint.evaluate(model, digits("test"), THREAT, limit=6, effort="quick").robust_accuracy == 0


def test_a_detector_is_fitted_in_front_of_other_defenses():
    inner = feint.defend(classifier(), defenses.BitDepth(3), fitted("pca"))
    detector = defenses.KernelDensity().fit(inner, digits("train"), THREAT, limit=300)
    assert detector.facts["classes"] == 10 and feint.defend(inner, detector)(digits("test")[0][:3]).shape == (3, 11)


def test_a_fit_repeats_and_leaves_all_else_as_it_was():
    net, heard = copy.deepcopy(classifier()).train(), []
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    def fit(seed):
        options = {"limit": 128, "epochs": 1, "seed": seed, "progress": lambda stage, done: heard.append(done)}
        return defenses.ActivationDetector(width=2).fit(net, digits("train"), THREAT, **options).threshold

    with torch.inference_mode():
        first = fit(0)
    assert heard == sorted(heard) and heard[-1] == 1
    assert first == fit(0) != fit(1)
    assert net.training and all(p.grad is None and p.requires_grad for p in net.parameters())
    assert all(map(torch.equal, net.parameters(), classifier().parameters(), strict=True))
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all() and states[2] == random.getstate()


@pytest.mark.parametrize("spec", ALL)
def test_a_function_of_vectors_in_other_units_with_no_labels(spec):
    x = 20 * torch.rand(128, 6, generator=torch.Generator().manual_seed(0)).double() - 10
    model = feint.Model(lambda x: (x[:, :3] - x[:, 3:]).softmax(1), bounds=(-10, 10))
    defended = feint.defend(model, defenses.parse(spec).fit(model, x, feint.L2(4), epochs=1))
    scores = defended(x)
    assert scores.shape == (128, 3 + (spec in DETECTORS)) and scores.isfinite().all()


@pytest.mark.parametrize(
    ("spec", "threat", "options", "message"),
    [
        ("lid", None, {}, "one budget above 0"),
        ("autoencoder", feint.L0(3), {}, "Linf, L2 or L1"),
        ("autoencoder", feint.Linf(8), {}, "8/255"),
        ("autoencoder", THREAT, {"epochs": 0}, "epochs"),
        ("autoencoder", THREAT, {"held_out": "x"}, "not a detector"),
        ("pca:0.001", THREAT, {"limit": 500}, "5,000 samples"),
        ("pca:5", THREAT, {}, "below 1"),
        ("pca:components=999", THREAT, {"limit": 200}, "at most"),
        ("pca", feint.Linf(1e-9), {"limit": 200}, "nothing to detect"),
        ("kerneldensity:layer=nowhere", THREAT, {}, "no layer 'nowhere'"),
        ("analysisbysynthesis", None, {"limit": 5}, "every class"),
    ],
)
def test_a_bad_fit_is_refused(spec, threat, options, message):
    with pytest.raises(feint.InputError, match=message):
        defenses.parse(spec).fit(classifier(), digits("train"), threat, **options)


def test_a_failed_fit_keeps_the_earlier_one():
    detector = copy.deepcopy(fitted("pca"))
    with pytest.raises(feint.InputError):
        detector.fit(classifier(), digits("train"), THREAT, limit=20)
    assert detector.calibration == fitted("pca").calibration


def test_a_file_cannot_name_code_and_must_be_whole(tmp_path):
    path, script = tmp_path / "defense", tmp_path / "evil.py"
    script.write_text("raise SystemExit")
    fitted(GENERATORS[0]).save(path)
    saved = Saved.read(path)
    saved.settings["settings"]["generator"] = f"{script}:net"
    saved.write(path)
    assert defenses.load(path).fitted
    Saved(saved.kind, saved.settings, {k: v for k, v in saved.tensors.items() if k != "codes"}).write(path)
    with pytest.raises(feint.InputError, match="whole DefenseGAN"):
        defenses.load(path)


def test_a_users_linear_generator_gives_the_orthogonal_projection_and_its_gradient(tmp_path):
    draws = torch.Generator().manual_seed(0)
    basis, generator = torch.linalg.qr(torch.randn(20, 3, generator=draws)).Q, nn.Linear(3, 20)
    generator.load_state_dict({"weight": 0.3 * basis, "bias": torch.zeros(20)})
    defense = defenses.DefenseGAN(generator, latent=3, steps=60, bounds=(-1, 1))
    x, outer = (0.4 + 0.2 * torch.rand(5, 20, generator=draws)).requires_grad_(), torch.randn(5, 20, generator=draws)
    projected = defense(x)
    assert torch.allclose(projected, 0.5 + (x - 0.5) @ basis @ basis.T, atol=2e-3)
    assert torch.allclose(torch.autograd.grad(projected, x, outer)[0], outer @ basis @ basis.T, atol=0.05)
    assert generator.training and generator.weight.requires_grad
    with pytest.raises(feint.InputError, match="nothing to save"):
        defense.save(tmp_path / "defense")
    for options, message in [({"latent": 4}, "Check latent"), ({"latent": 3}, "bounds")]:
        with pytest.raises(feint.InputError, match=message):
            defenses.DefenseGAN(generator, **options)


def test_synthesis_scores_the_evidence_bound_and_its_gradient_is_the_reconstruction():
    defense, x = fitted(GENERATORS[1]), digits("test")[0][:4].clone().requires_grad_()
    scores, codes = feint.defend(classifier(), defense)(x), defense._explain(x.flatten(1))
    error = defense.generators(codes) - x.detach().flatten(1)
    bound = -error.square().sum(2) / defense.facts["prior"] - codes.square().sum(2) / 2
    assert torch.allclose(scores, bound.T, rtol=1e-3)
    gradient = torch.autograd.grad(scores[:, 3].sum(), x)[0].flatten(1)
    assert torch.allclose(gradient, 2 * error[3] / defense.facts["prior"], atol=1e-3)


@pytest.mark.parametrize("spec", GENERATORS)
def test_a_generators_proposals_lead_to_wrong_answers(spec):
    x, y = (part[:16] for part in digits("test"))
    model = feint.defend(classifier(), fitted(spec))
    defense, behind = model.stages()[0]
    assert min(share(model, found, y) for found in defense.propose(x, Goal(y), THREAT, behind)) < 0.4


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.middle, self.first = nn.Linear(4, 2), nn.Linear(8, 4), nn.Conv1d(1, 2, 3)

    def forward(self, x):
        return self.head(self.middle(self.first(x).relu().flatten(1)).relu())


def test_hidden_layers_are_found_in_the_order_of_the_pass():
    def found(net, x):
        return hidden_layers(feint.defend(net).classifier, x)

    assert found(classifier(), torch.rand(2, 1, 14, 14)) == ["1", "4"]
    assert found(Functional(), torch.rand(2, 1, 6)) == ["first", "middle"]
    assert found(lambda x: x, torch.rand(2, 6)) == []


@pytest.mark.parametrize("shape", [(64, 56, 56), (197, 768), (32, 5, 9, 9), (2048, 7, 7), (10,)])
def test_pooling_keeps_rows_narrow(shape):
    rows = pooled(torch.ones(2, *shape))
    assert rows.ndim == 2 and rows.shape[1] <= 2048 and torch.allclose(rows, torch.ones(()))


def test_the_command_fits_on_the_training_split_and_evaluate_takes_its_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    x, y = toy.samples(260)
    np.savez("splits.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    job = ["fit", "pca:0.1", "model.py:net", "splits.npz", "--eps", "0.1", "--out", "d.safetensors", "--json"]
    assert main(job) == 0
    figures, detector = json.loads(capfd.readouterr().out), defenses.load("d.safetensors")
    assert figures["clean"] == 0.4 * 200 / 2 and figures["roc"] == detector.calibration.roc
    assert f"{figures['auc']:.3f}" in Path("d-roc.html").read_text(encoding="utf-8")
    assert main(job) == 2 and "exists" in capfd.readouterr().err
    assert main(["evaluate", "model.py:net", "splits.npz", "--eps", "0", "--defense", "d.safetensors", "--json"]) == 0
    expected = share(feint.defend(toy.net(), detector), x[200:], y[200:])
    assert json.loads(capfd.readouterr().out)["clean_accuracy"] == pytest.approx(expected)
