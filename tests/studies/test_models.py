"""Studies on models and data that are less tidy."""

import pytest
import torch
import toy
from torch import nn

import feint
from feint import InputError, Linf
from feint.attacks import BIM, FGSM
from feint.studies import Clever, Grid, Map, Noise, Subspace, Target, Transfer

X, Y = toy.samples(24)
BALL = Linf(0.03)
SMALL = [
    Target(BALL, queries=30),
    Grid(budgets=[0.03], step_sizes=[0.01], attack=BIM(steps=2), compare=False),
    Transfer(BALL, FGSM()),
    Noise(BALL, FGSM(), draws=1),
    Clever(BALL, batches=2, points=2, compare=False),
    Subspace(BALL, directions=4),
    Map(BALL, cells=2),
]
every = pytest.mark.parametrize("study", SMALL, ids=lambda study: study.name)


class Behind(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.net = step, toy.net()

    def forward(self, x):
        return self.net(self.step(x))


def others(study):
    return [toy.net(1)] * study.comparative


@every
def test_the_form_of_model_and_data_changes_nothing_and_leaves_no_trace(study):
    net = toy.net()
    usual = feint.study(study, net, (X, Y), others=others(study), limit=8)
    assert net.training and all(weight.grad is None for weight in net.parameters())
    untidy = nn.Sequential(nn.Dropout(), *net)
    pixels, peers = (255 * X).round().byte().movedim(1, -1).numpy(), others(study)
    state = torch.get_rng_state()
    with torch.inference_mode():
        same = feint.study(study, untidy, (pixels, Y.numpy()), others=peers, limit=8)
    assert same.table.texts() == usual.table.texts() and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("study", [SMALL[0], *SMALL[-2:]], ids=lambda study: study.name)
def test_flat_samples_with_no_labels_are_drawn(study):
    findings = feint.study(study, toy.net()[1], X.flatten(1), limit=3)
    assert findings.clean_accuracy == 1 and "no labels" in findings.notes[0]
    assert findings.svg().startswith("<svg") and "nan" not in findings.svg().partition("base64")[0]


def test_another_model_may_take_other_inputs():
    wide = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), toy.net())
    nn.init.constant_(wide[0].weight, 1 / 3)
    other = feint.Model(wide, bounds=(0, 255), std=255)
    table = feint.study(Transfer(BALL, FGSM()), toy.net(), (X, Y), others={"colour": other}).table
    assert table.column("colour") == table.column("Sequential")
    assert table["colour"]["colour"] == pytest.approx(toy.robust(X, Y, 0.03).mean())


def test_with_labels_alone_the_target_is_reached_from_its_own_samples():
    net = toy.net(classes=4)
    x, y = toy.samples(60, net)

    def labels(x):
        return torch.tensor(net(x).argmax(1).tolist())

    findings = feint.study(Target(source=0, target=3, queries=100), labels, (x, y), limit=3)
    assert findings.table["Labels only, Linf"]["Reached"] == 1
    for study in (Clever(), Subspace()):
        with pytest.raises(InputError, match="needs gradients"):
            feint.study(study, lambda x: (x.detach().numpy().sum((1, 2, 3)) > 18).astype(int), (X, Y))


@pytest.mark.parametrize(
    ("model", "masked"),
    [
        (Behind(lambda x: (255 * x).round() / 255), True),
        (toy.Noisy(), True),
        (nn.Sequential(toy.net(), nn.LogSoftmax(1)), False),
    ],
    ids=["rounding", "noise", "log-softmax"],
)
def test_clever_is_flagged_when_gradients_are_masked(model, masked):
    findings = feint.study(SMALL[4], model, (X, Y), limit=4)
    assert any("gradients are masked" in text for text in findings.warnings) == masked


def test_clever_is_flagged_when_an_example_is_nearer():
    def cliff(x):
        """All but flat, except for a step 0.1 away that few draws land on."""
        lead = (1000 * (0.6 - x)).tanh() + 0.01 * (0.6 - x)
        return torch.cat([lead, -lead], 1)

    findings = feint.study(Clever(Linf(0.4), batches=2, points=1), cliff, torch.full((1, 1), 0.5))
    assert findings.table["Attacked"]["CLEVER over it"] == pytest.approx(4, rel=0.02)
    assert any("too high on 1 of 1" in text for text in findings.warnings)


def test_nan_is_never_robust():
    x = X.clone()
    x[1:4, 0, 0, 0] = 1
    findings = feint.study(Noise(Linf(1e-4), FGSM(), draws=1), toy.Faulty(), (x, toy.net()(x).argmax(1)))
    assert findings.failed and "NaN" in findings.warnings[0]
    assert set(findings.table.column("Accuracy at Linf 0.0001")) == {21 / 24}


@pytest.mark.parametrize("study", [SMALL[1], SMALL[3]], ids=lambda study: study.name)
def test_a_budget_on_another_scale_is_said_first(study):
    findings = feint.study(study, toy.net(), (255 * X, Y), bounds=(0, 255), std=255)
    assert "use 7.65" in findings.warnings[0]


def test_labels_that_do_not_fit_the_model_are_said_first():
    findings = feint.study(SMALL[1], toy.net(), (X, 1 - Y))
    assert "say little about its robustness" in str(findings).splitlines()[1]
    with pytest.raises(InputError, match="none of the 16 samples"):
        feint.study("clever", toy.net(), (X, 1 - toy.net()(X).argmax(1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: feint.study("cleaver"), "Choose from clever"),
        (lambda: feint.study("noise", toy.net()), "both a model and its data"),
        (lambda: feint.study("noise", toy.net(), (X, Y), others=[toy.net()]), "takes one model"),
        (lambda: feint.study("noise", toy.net(), (X, Y), limit=0), "from 1 up"),
        (lambda: feint.study(Noise(Linf(8)), toy.net(), (X, Y)), "8/255"),
        (lambda: feint.study(Grid(budgets=[0.1, 8]), toy.net(), (X, Y)), "8/255"),
        (lambda: feint.study(Target(source=1, target=1), toy.net(), (X, Y)), "two classes"),
        (lambda: feint.study(Target(target=7), toy.net(), (X, Y)), "not among"),
        (lambda: feint.study(Target(source=0), toy.net(), (X[Y == 1], Y[Y == 1])), "no sample of class 0"),
        (lambda: Noise(feint.Rotation(30, 3)), "one plain threat"),
        (lambda: Noise(Linf(0)), "above 0"),
        (lambda: Noise(draws=0), "whole number"),
        (lambda: Clever(prove=-1), "seconds"),
        (lambda: Grid(attack=FGSM()), "no step size"),
        (lambda: Grid(step_sizes=["big"]), "numbers above 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
