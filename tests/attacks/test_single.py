"""What stands between an attack and the result."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from attacks.bench import Linear, attacked, solve, solver_for
from PIL import Image

from feint import demo
from feint.attacks import (
    APGD,
    BIM,
    EAD,
    FGSM,
    JSMA,
    METHODS,
    PGD,
    Attack,
    CarliniWagner,
    DeepFool,
    HopSkipJump,
    RayS,
    Square,
    by_name,
)
from feint.cli import main
from feint.core.errors import InputError
from feint.core.norms import L0, L2, Linf


@pytest.mark.parametrize("lie", [lambda x: 1 - x, lambda x: 9 - 17 * x, lambda x: x * torch.nan])
@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize("ball", [Linf, L2])
def test_a_lying_attack_gets_nothing_past_the_final_check(lie, is_minimal, ball):
    @dataclass(frozen=True)
    class Liar(Attack):
        minimal = is_minimal

        def search(self, run):
            run.score(lie(run.x))
            run.found.x[:], run.found.gain[:], run.found.distance[:] = lie(run.x), 10, 0
            yield

    net = Linear()
    x, y = net.samples()
    shard = attacked(net, x, y, ball(float(net.nearest(x, y, ball.norm).min()) / 2), Liar())
    assert "broken" not in shard.rows.status
    assert torch.equal(shard.adversarial, x)


def test_nan_near_a_sample_is_an_error_and_not_robustness():
    net = Linear()
    x, y = net.samples()

    def model(z):
        near = (z - x[-1]).abs().flatten(1).amax(1, keepdim=True)
        return net(z) + torch.where((near > 0) & (near < 0.01), torch.nan, 0)

    assert attacked(model, x, y, Linf(1e-4), PGD()).rows.status.tolist() == ["unbroken"] * 11 + ["error"]


@pytest.mark.parametrize("attack", [FGSM(), APGD(steps=20), CarliniWagner(50, rounds=2)], ids=lambda a: a.name)
@pytest.mark.parametrize("error", [0.2, -0.2, torch.nan])
def test_a_coarse_twin_costs_no_strength(attack, error):
    net = Linear(classes=2)
    x, y = net.samples(64)
    solver = solver_for(net, x, L2(None if attack.minimal else 0.05), attack)
    views = solver._views
    views.fast = precise = views.precise
    plain = solve(solver, x, y).rows
    views.fast = replace(precise, forward=lambda x: precise.forward(x) + torch.tensor([error, 0]), tolerance=0.21)
    coarse = solve(solver, x, y).rows
    assert (coarse.status == plain.status).all() and (plain.status == "broken").sum() > 10
    assert coarse.distance == pytest.approx(plain.distance, rel=2e-3)
    assert (coarse.margin[coarse.status == "unbroken"] > 0).all()


@pytest.mark.parametrize("threat", [L2(), L2(0.05), L2(levels=256), L0()], ids=repr)
@pytest.mark.parametrize("error", [0.03, -0.03])
def test_a_minimal_attack_searches_on_the_coarse_twin_and_ends_on_the_true_boundary(threat, error):
    net = Linear(classes=2)
    x, y = net.samples(64)
    solver = solver_for(net, x, threat, JSMA() if threat.norm == "L0" else CarliniWagner(50, rounds=2))
    views, asked = solver._views, []
    views.fast = precise = views.precise
    plain = solve(solver, x, y).rows

    def coarse_forward(x):
        asked.append(len(x))
        return precise.forward(x) + torch.tensor([error, 0])

    views.fast = replace(precise, forward=coarse_forward, tolerance=0.06)
    coarse = solve(solver, x, y).rows
    assert sum(asked) > coarse.backward.sum() / 2
    assert (coarse.status == plain.status).all()
    if threat.levels:  # rounding moves each distance a little, either way
        assert np.mean(coarse.distance / plain.distance) == pytest.approx(1, abs=5e-3)
    elif threat.eps is None:
        assert coarse.distance == pytest.approx(plain.distance, rel=5e-3)


@pytest.mark.parametrize("method", ["cw --norm l2 --steps 20", "deepfool", "jsma --norm l0 --set direction=up"])
def test_the_command_line_stores_targeted_minimal_examples_on_the_8_bit_grid(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (part[:4] for part in demo.digits())
    np.savez("digits.npz", x=(x * 255).round().byte().numpy(), y=y.numpy())
    Path("model.py").write_text("from feint.demo import plain_model")
    assert main(f"attack model.py:plain_model digits.npz --method {method} --target 5 --out run".split()) == 0
    files = sorted(Path("run").rglob("*.png"))
    images = torch.tensor(np.stack([Image.open(file) for file in files]))[:, None] / 255
    assert demo.plain_model()(images).argmax(1).tolist() == [5] * 4


@pytest.mark.parametrize("attack", [PGD(steps=10), CarliniWagner(20, rounds=2)], ids=lambda a: a.name)
def test_a_random_model_is_fooled_on_fresh_draws(attack):
    net = Linear(classes=2)
    x, y = net.samples(6)
    solver = solver_for(lambda x: net(x) + 0.05 * torch.randn(len(x), 2), x, L2(0.6), attack)
    views = solver._views
    views.random = True
    views.fast = views.precise = replace(views.exact, draws=4)
    rows = solve(solver, x, y).rows
    assert rows.robust.max() <= 0.05
    assert (rows.backward >= 40).all()


def test_a_budget_of_zero_asks_nothing():
    net = Linear()
    rows = attacked(net, *net.samples(), Linf(0), PGD()).rows
    assert (rows.status == "unbroken").all() and not rows.forward.any()


@pytest.mark.parametrize(
    ("labels_only", "threat", "attack", "message"),
    [
        (False, L2(1), RayS(), "not in L2. .* fit: .*PGD.*Square.*HopSkipJump"),
        (False, L2(), BIM(), "needs a budget.* fit: (?!.*BIM).*CarliniWagner.*HopSkipJump"),
        (True, L2(1), Square(), "needs scores, and the model gives only labels.* fit: (?!.*PGD).*HopSkipJump"),
    ],
)
def test_an_attack_that_does_not_fit_is_refused_naming_those_that_do(labels_only, threat, attack, message):
    net = Linear()
    with pytest.raises(InputError, match=message):
        solver_for(net.labels if labels_only else net, net.samples()[0], threat, attack)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        (PGD, "steps", 0),
        (PGD, "steps", 2.5),
        (PGD, "restarts", True),
        (BIM, "step_size", np.nan),
        (APGD, "loss", "hinge"),
        (Square, "fraction", 1.5),
        (HopSkipJump, "queries", "many"),
        (CarliniWagner, "confidence", -1),
        (DeepFool, "candidates", 0),
        (DeepFool, "overshoot", -0.1),
        (EAD, "beta", "high"),
        (JSMA, "direction", "left"),
    ],
)
def test_bad_hyperparameters_are_refused(method, name, value):
    with pytest.raises(InputError, match=f"{method.__name__}'s {name} must be"):
        method(**{name: value})


def test_attacks_are_found_by_name():
    assert all(by_name(name) is by_name(method.__name__) is method for name, method in METHODS.items())
    assert (by_name("CW"), by_name("hsj")) == (CarliniWagner, HopSkipJump)
    with pytest.raises(InputError, match=r"Choose from .*fgsm"):
        by_name("pdg")


def test_a_users_attack_may_give_a_parameter_its_own_meaning():
    @dataclass(frozen=True)
    class Own(PGD):
        beta: float = -1

    assert Own().beta == -1
    with pytest.raises(InputError, match="steps"):
        Own(steps=0)
