"""The pieces of the transfer attacks, against their definitions."""

import numpy as np
import pytest
import torch
from attacks.bench import Linear, searched
from torch import nn
from torch.nn import functional

import feint
from feint.attacks.transfer import (
    BSR,
    DIFGSM,
    MIFGSM,
    SINIFGSM,
    TIFGSM,
    Jitter,
    Noise,
    Recipe,
    Resize,
    ScheduledEnsemble,
    Shuffle,
    Substitute,
    Transfer,
    Translate,
)
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.run import Run

SHAPE = (3, 18, 20)


def smooth_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(SHAPE)), 16), nn.Tanh(), nn.Linear(16, 4)).double()


def images(count=4):
    x = torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
    return 0.2 + 0.6 * x, torch.arange(count) % 4


def slope(forward, x, y):
    x = x.detach().requires_grad_()
    scores = forward(x)
    odds = scores.scatter(1, y[:, None], -torch.inf).logsumexp(1) - scores.gather(1, y[:, None])[:, 0]
    return torch.autograd.grad(odds.sum(), x)[0]


def balanced(gradient):
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True)


def transformed(transform, x, bounds=(0, 1)):
    model = Model(lambda x: x.flatten(1)[:, :2], bounds=bounds).bind(x)
    run = Run(Oracle.exact(model), feint.Linf(0.1), x, Goal(torch.zeros(len(x)).long()), np.arange(len(x)))
    return transform(x, run, 0)


@pytest.mark.parametrize(("attack", "copies", "ahead"), [(MIFGSM(5, 0.03, 0.7), 1, 0), (SINIFGSM(5, 0.03, 0.7), 5, 1)])
def test_momentum_follows_its_papers(attack, copies, ahead):
    net, (x, y) = smooth_net(), images()
    point, velocity = x, 0
    for _ in range(5):
        at = point + ahead * 0.03 * 0.7 * velocity
        gradient = sum(slope(lambda x, i=i: net(x / 2**i), at, y) for i in range(copies))
        velocity = 0.7 * velocity + balanced(gradient)
        point = (point + 0.03 * velocity.sign()).clamp(x - 0.08, x + 0.08)
    found = searched(net, x, y, feint.Linf(0.08), attack)
    assert torch.isclose(found.x, point).double().mean() > 0.995  # the paper looks ahead past the bounds
    assert (found.backward == 5 * copies).all()


def test_translate_convolves_the_gradient_with_a_gaussian():
    x, outer = images()[0].requires_grad_(), images()[0].square()
    seen = transformed(Translate(1.5), x)
    line = (-torch.arange(-6, 7).double().square() / 4.5).exp()
    kernel = (line.outer(line) / line.sum() ** 2).expand(3, 1, 13, 13)
    assert torch.equal(seen, x)
    assert torch.allclose(torch.autograd.grad(seen, x, outer)[0], functional.conv2d(outer, kernel, padding=6, groups=3))


@pytest.mark.parametrize(
    "idle", [Resize(1, 1), Jitter(0), Shuffle(1, 0), Jitter(0.5, probability=0), Noise(0)], ids=repr
)
def test_a_transform_of_no_size_changes_nothing(idle):
    x, _ = images()
    assert torch.allclose(transformed(idle, x), x)


def test_resize_pads_with_black_and_keeps_the_whole_image():
    x = torch.ones(20, 1, 40, 40)
    seen = transformed(Resize(0.5, 0.5), x, bounds=(-1, 1))
    assert seen.min() == -1 and torch.allclose((seen + 1).mean((1, 2, 3)) / 2, torch.tensor(0.25), atol=0.02)
    assert len(seen.flatten(1).unique(dim=0)) > 10


def test_shuffle_moves_blocks_and_loses_only_the_corners_that_it_turns_away():
    x = torch.linspace(0, 1, 96).expand(20, 1, 96, 96)
    seen = transformed(Shuffle(3, 0), x)
    assert (seen.flatten(1).sort().values - x.flatten(1).sort().values).abs().mean() < 0.015
    assert ((seen - x).abs().mean((1, 2, 3)) > 0.1).sum() > 10
    kept = transformed(Shuffle(3, 24), torch.ones_like(x)).mean((1, 2, 3))
    assert (kept > 0.8).all() and (kept < 0.98).all()


@pytest.mark.parametrize("shape", [(40,), (2, 40), (1, 8, 8), (1, 16, 16, 16)], ids=str)
def test_other_inputs_than_images_are_not_warped(shape):
    x = torch.rand(2, *shape)
    assert all(transformed(piece, x) is x for piece in (Resize(), Jitter(), Shuffle(), Translate()))


@pytest.mark.parametrize("attack", [Transfer(4), DIFGSM(4), TIFGSM(4), BSR(2), ScheduledEnsemble(4)], ids=repr)
def test_the_draws_on_images_belong_to_the_sample(attack):
    net = Linear(SHAPE)
    x, y = net.samples(6)
    whole, part = (searched(net, x[:n], y[:n], feint.Linf(0.1), attack, batch=n).x for n in (6, 2))
    assert torch.equal(whole[:2], part) and not torch.equal(part, x[:2])


@pytest.mark.parametrize("fusion", ["logits", "sum", "balanced"])
def test_surrogates_are_fused_as_asked(fusion):
    nets, (x, y) = [smooth_net(1), smooth_net(2)], images()
    nets[1][3].weight.data *= 5
    slopes = [slope(net, x, y) for net in nets]
    gradient = {
        "logits": slope(lambda x: (nets[0](x) + nets[1](x)) / 2, x, y),
        "sum": sum(slopes),
        "balanced": sum(map(balanced, slopes)),
    }[fusion]
    result = feint.attack(smooth_net(), (x, y), feint.Linf(0.1), Recipe(1, fusion=fusion), surrogates=nets)
    assert ((result.adversarial - x).sign() == gradient.sign()).double().mean() > 0.99


def test_a_scheduled_ensemble_sums_each_steps_subset_and_picks_its_preset():
    nets, (x, y) = [smooth_net(seed) for seed in (1, 2, 3)], images()
    targets, point = (y + 1) % 4, x
    for subset in ([0, 2], [1], [0, 2]):
        step = -sum(slope(nets[at], point, targets) for at in subset).sign() * 0.1 * 1.25 / 3
        point = (point + step).clamp(x - 0.1, x + 0.1)

    def made(preset):
        attack = ScheduledEnsemble(3, schedule=[[0, 2], [1]], preset=preset)
        return feint.attack(smooth_net(), (x, y), feint.Linf(0.1), attack, target=targets, surrogates=nets)

    result = made(None)
    assert torch.isclose(result.adversarial, point).double().mean() > 0.98
    assert (result.rows.backward == 5).all()
    assert torch.isclose(made("untargeted").adversarial, point).double().mean() < 0.7


@pytest.mark.parametrize(
    "make",
    [
        lambda: MIFGSM(momentum=-1),
        lambda: DIFGSM(probability=2),
        lambda: TIFGSM(sigma="wide"),
        lambda: BSR(blocks=2.5),
        lambda: BSR(copies=0),
        lambda: Transfer(softness=float("nan")),
        lambda: Transfer(softness=None),
        lambda: Recipe(transforms=Resize()),
        lambda: Recipe(fusion="votes"),
        lambda: ScheduledEnsemble(schedule=[0, 1]),
        lambda: ScheduledEnsemble(schedule=[[]]),
        lambda: ScheduledEnsemble(preset="fast"),
        lambda: Substitute(queries=0),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(feint.InputError, match="'s "):
        make()
