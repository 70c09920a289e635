"""Examples made on surrogates: what comes back, what is refused, and what the papers claim."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from attacks.bench import Linear
from PIL import Image
from torch import nn

import feint
from feint import demo
from feint.attacks import FMN, MIFGSM, PGD, FeatureAdversary, HopSkipJump, ScheduledEnsemble, Square, Transfer
from feint.attacks.transfer import Jitter, Recipe, Substitute, Translate
from feint.cli import main
from feint.core.goal import Goal
from feint.io.card import Card, Framing, Published
from feint.io.models.hubs import Framed

THREAT = feint.Linf(toy.EPS)


@pytest.fixture(scope="module")
def digits():
    return tuple(part[:150] for part in demo.digits())


def trained(seed, *layers):
    torch.manual_seed(seed)
    net, (x, y) = nn.Sequential(*layers), demo.digits("train")
    for layer in net:
        getattr(layer, "reset_parameters", lambda: None)()
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for rows in torch.randperm(len(x)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
    return net


@pytest.fixture(scope="module")
def others():
    return [
        trained(0, nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
        trained(1, nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 10)),
        trained(2, nn.Conv2d(1, 12, 7, 3), nn.ReLU(), nn.Flatten(), nn.Linear(768, 10)),
    ]


@pytest.mark.parametrize("attack", [Transfer(5), PGD(5)], ids=repr)
@pytest.mark.parametrize("target", [None, 1])
def test_every_row_is_returned_and_scored_as_it_is(attack, target):
    net, (x, y), asked = toy.net(), toy.samples(), []

    def labels(x):
        asked.append(len(x))
        return net(x).argmax(1).numpy()

    result = feint.attack(labels, (x, y), THREAT, attack, surrogates=[toy.net(5)], target=target)
    answers = net(result.adversarial).argmax(1)
    assert THREAT.contains(result.adversarial, x, (0, 1)).all()
    assert ((result.adversarial - x).abs().flatten(1).amax(1) > 0.99 * toy.EPS).all()
    assert (result.rows.robust[:, 0] == (answers == y).numpy()).all()
    assert (result.rows.adversarial_prediction == answers.numpy()).all()
    assert result.counts["misclassified"] == 10 and result.counts["unbroken"] > 0
    assert (result.rows.backward == 5).all() and sum(asked) < 2 * len(x) + 50
    assert "no evaluation of robustness" in str(result) and "Robust accuracy" not in str(result)


def test_the_model_has_no_say_in_the_examples():
    made = [feint.attack(toy.net(n), toy.samples(), THREAT, Transfer(3), surrogates=toy.net(5)) for n in (0, 1)]
    assert torch.equal(made[0].adversarial, made[1].adversarial)


def test_with_no_surrogate_it_runs_to_the_end_on_the_model_itself():
    x, y = toy.samples()
    result = feint.attack(toy.net(), (x, y), THREAT, MIFGSM())
    assert result.robust_accuracy == toy.robust(x, y, toy.EPS).mean()
    assert (result.rows.backward == 10).all() and ((result.adversarial - x).abs() > 0.99 * toy.EPS).all()
    assert torch.equal(feint.attack(toy.net(), (x, y), feint.Linf(0), MIFGSM()).adversarial, x)


@pytest.mark.parametrize(
    "attack", [FMN(20), Square(queries=200), HopSkipJump(queries=300), FeatureAdversary("1")], ids=repr
)
def test_other_kinds_of_attack_take_surrogates(attack):
    result = feint.attack(toy.net(), toy.samples(12), feint.Linf(0.3), attack, surrogates=[toy.net()])
    assert result.robust_accuracy < 0.5 < result.clean_accuracy


def test_a_surrogate_has_its_own_size_channels_range_and_normalisation(digits):
    net, (x, y) = demo.plain_model(), (part[:40] for part in digits)

    def large(x):
        assert x.shape[1:] == (3, 64, 64)
        return net(nn.functional.interpolate((x[:, :1] * 50 + 100) / 255, 28, mode="area"))

    surrogate = feint.Model(large, bounds=(0, 255), mean=[100] * 3, std=[50] * 3)
    result = feint.attack(net, (x, y), feint.Linf(0.25), MIFGSM(), surrogates=[surrogate])
    assert result.robust_accuracy < 0.1 and not result.notes


@pytest.mark.parametrize(
    ("shift", "scale", "labelled", "note"),
    [
        (0, 1, True, None),
        (3, 0.5, True, "the model's mean and std"),
        (0.5, 0.5, False, "inputs from -1 to 1"),
        (0, 1 / 255, True, "inputs from 0 to 255"),
        (torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225]), True, "ImageNet's mean and std"),
    ],
    ids=["none", "shared", "centred", "bytes", "imagenet"],
)
def test_a_bare_surrogate_gets_the_normalisation_that_it_was_trained_with(shift, scale, labelled, note):
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.rand(60, 3, 4, 4, generator=generator), torch.randn(48, 5, generator=generator)
    shift, scale = (torch.as_tensor(part).view(-1, 1, 1) for part in (shift, scale))

    def net(x):
        return (5 * (x - 0.5)).tanh().flatten(1) @ weights

    victim, y = feint.Model(lambda z: net(z * 0.5 + 3), mean=3, std=0.5), net(x).argmax(1)
    data = (x[y.argsort()], y.sort().values) if labelled else x
    found, wanted = (
        feint.attack(victim, data, feint.Linf(0.02), MIFGSM(3), surrogates=[surrogate])
        for surrogate in (lambda z: net(z * scale + shift), feint.Model(net))
    )
    assert torch.isclose(found.adversarial, wanted.adversarial).double().mean() > 0.99
    assert found.robust_accuracy == wanted.robust_accuracy < 0.8
    said = [line for line in found.notes if line.startswith("Surrogate")]
    assert len(said) == (note is not None) and all(note in line for line in said)


def test_surrogates_see_the_crop_that_a_published_model_takes():
    net, framing = Linear((3, 16, 16), classes=2), Framing((16, 16), 20)
    hub = Published(Framed(net, framing), card=Card(framing))
    x = 0.2 + 0.6 * torch.rand(6, 3, 30, 30, generator=torch.Generator().manual_seed(0))
    own, *others = (
        feint.attack(hub, x, feint.Linf(0.05), MIFGSM(2), surrogates=surrogates).adversarial
        for surrogates in ((), [hub], [feint.Model(net)])
    )
    assert all(torch.isclose(other, own).double().mean() > 0.99 for other in others)


def test_a_surrogate_is_tried_on_all_classes_of_sorted_data():
    x, y = toy.samples(200)
    x, y = x[y.argsort()], y.sort().values
    result = feint.attack(
        toy.net(), (x, y), THREAT, MIFGSM(1), surrogates=[lambda x: toy.net()(x) - torch.arange(2) * 1e6]
    )
    assert "seldom right" in result.notes[-1]


def test_under_a_mask_the_whole_budget_goes_where_it_may():
    net, mask = Linear((1, 20, 20), classes=2), torch.zeros(20, 20)
    mask[3:7, 12:16] = 1
    (x, y), threat = net.samples(6), feint.L2(0.05, mask=mask)
    x.requires_grad_()
    slope = torch.autograd.grad(Goal(y).gain(net(x)).sum(), x)[0] * mask
    x, recipe = x.detach(), Recipe(1, 0.05, transforms=[Translate(0.3), Jitter(0.3)])
    change = feint.attack(net, (x, y), threat, recipe, surrogates=[net]).adversarial - x
    assert torch.allclose(change, 0.05 * slope / slope.norm(dim=(2, 3), keepdim=True), atol=1e-3)


def test_surrogates_and_generators_are_left_alone():
    other = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), toy.net(5)).train()
    victim, data = toy.net(), toy.samples(10)
    before = [tensor.clone() for tensor in (*other.state_dict().values(), torch.get_rng_state())]
    with torch.inference_mode():
        feint.attack(victim, data, THREAT, Transfer(2), surrogates=[other, Substitute(20, 10)])
    assert all(map(torch.equal, before, (*other.state_dict().values(), torch.get_rng_state()), strict=True))
    assert other.training and all(p.grad is None for p in (*other.parameters(), *victim.parameters()))


def test_a_random_model_is_scored_over_its_draws():
    net = toy.net()
    noisy = lambda x: net(x + 0.1 * torch.randn_like(x))  # noqa: E731
    result = feint.attack(noisy, toy.samples(20), THREAT, MIFGSM(), surrogates=[net])
    assert (result.rows.robust % 1).any() and result.robust_accuracy < result.clean_accuracy


def test_a_surrogate_that_fails_or_is_set_up_wrongly_does_not_pass_in_silence():
    net, (x, y) = toy.net(), toy.samples()
    x[51, 0, 0, 0] = 1
    failing = lambda x: net(x) + (0.95 - x[:, 0, 0, :1]).sqrt()  # noqa: E731
    result = feint.attack(net, (x, y), THREAT, MIFGSM(), surrogates=[failing])
    assert np.flatnonzero(result.status == "error").tolist() == [51] and "surrogate gave NaN" in result.notes[0]
    result = feint.attack(net, (x, y), THREAT, MIFGSM(), surrogates=[lambda x: -net(x)])
    assert "seldom right" in result.notes[0]


@pytest.mark.parametrize(
    ("attack", "surrogate", "message"),
    [
        (Transfer(), toy.net(classes=3), "has 3 classes, and the model has 2"),
        (Transfer(), lambda x: (x.detach().numpy().mean((1, 2, 3)) > 0.5).astype(int), "gives only labels"),
        (Transfer(), nn.Linear(7, 2), "Surrogate Linear: The model fails on inputs"),
        (Transfer(), "missing.py:net", "Surrogate missing.py:net: There is no file"),
        (Transfer(), "substitute:many", "number of queries"),
        (ScheduledEnsemble(schedule=[[0, 1]]), toy.net(), "count from 0 to 0"),
    ],
)
def test_bad_surrogates_are_refused(attack, surrogate, message):
    with pytest.raises(feint.InputError, match=message):
        feint.attack(toy.net(), toy.samples(10), THREAT, attack, surrogates=[surrogate])


def test_the_command_stores_every_picture_and_resumes_only_with_the_same_surrogates(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    Path("theirs.py").write_text("import toy\nnet = toy.net(5)\n")
    line = "attack model.py:net data.npz --eps 4/255 --surrogate theirs.py:net --surrogate substitute:40 --out run"
    assert main([*shlex.split(line), "--json"]) == 0
    figures, (x, y) = json.loads(capfd.readouterr().out), toy.samples()
    assert figures["settings"]["attack"] == "Transfer" and "40 queries" in " ".join(figures["notes"])
    assert "--surrogate theirs.py:net --surrogate substitute:40" in figures["command"]
    examples = feint.load("run").adversarial
    pictures = sorted(np.asarray(Image.open(path)).tobytes() for path in Path("run/images").rglob("*.png"))
    assert pictures == sorted((image * 255).round().byte().numpy().tobytes() for image in examples)
    assert (((examples - x) * 255).round().abs().flatten(1).amax(1) == 4).all()
    assert (toy.net()(examples).argmax(1) == y).double().mean() == figures["robust_accuracy"]
    assert feint.check("run", trust_code=True).passed and main(shlex.split(line)) == 0
    Path("theirs.py").write_text("import toy\nnet = toy.net(6)\n")
    assert main(shlex.split(line)) == 2 and "differs in: surrogate" in capfd.readouterr().err
    assert main(shlex.split("attack model.py:net data.npz --eps 4/255")) == 2


def margin(data, attack, surrogates):
    """How far the demo's model stays from a wrong answer, on average."""
    net, (x, y) = demo.plain_model(), data
    examples = feint.attack(net, (x, y), feint.Linf(0.15), attack, surrogates=surrogates).adversarial
    return -float(Goal(y).gain(net(examples).detach()).mean())


def test_the_pieces_add_up(digits, others):
    recipes = [Recipe(momentum=0), Recipe(), Recipe(transforms=[Jitter(0.1)]), Transfer(20)]
    margins = [margin(digits, recipe, others[1:2]) for recipe in recipes]
    assert margins == sorted(margins, reverse=True)


@pytest.mark.parametrize("attack", [Transfer(20), ScheduledEnsemble()], ids=repr)
def test_an_ensemble_beats_its_best_member(digits, others, attack):
    """The claim is about members of like worth. The third is built like the victim, and poorer ones dilute it."""
    mlp, pooled, lookalike = (margin(digits, attack, [other]) for other in others)
    assert margin(digits, attack, others[:2]) < min(mlp, pooled) - 0.1
    assert lookalike < min(mlp, pooled) - 0.5
    assert margin(digits, attack, others) < (mlp + pooled + lookalike) / 3 - 0.3


def test_a_substitute_from_labels_beats_noise_by_a_wide_margin(digits):
    net, (x, y), asked = demo.plain_model(), digits, []

    def labels(x):
        asked.append(len(x))
        return net(x).argmax(1)

    learned = Substitute(queries=700).fit(labels, demo.digits("train"))
    assert learned.queries == 700 <= sum(asked) < 720
    result = feint.attack(net, (x, y), feint.Linf(0.2), Transfer(20), surrogates=[learned])
    noisy = (x + 0.2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).sign()).clamp(0, 1)
    assert result.robust_accuracy < (labels(noisy) == y).double().mean() - 0.25
