"""A NaN or infinite gradient at a bound gives the same result as the same function without it."""

import pytest
import torch
import toy
from torch import nn

import feint
from feint.attacks import FGSM, PGD
from feint.core.model import Model
from feint.twin import Views
from feint.twin.singularities import InteriorGradient

EPS = 0.1
IDENTITIES = {
    "sqrt": lambda x: x.sqrt() ** 2,
    "gamma": lambda x: (x ** (1 / 2.2)) ** 2.2,
    "log": lambda x: x.log().exp(),
    "upper_bound": lambda x: 1 - (1 - x).sqrt().square(),
}


def create_samples():
    """Images in which most pixels are at a bound."""
    x = (torch.rand(40, 1, 6, 6, generator=torch.Generator().manual_seed(0)) * 9 - 4).clamp(0, 1)
    return x, toy.net()(x).argmax(1)


def compute_robust_mask(x, y, transform):
    """The closed form, for a linear model behind an increasing elementwise `transform`."""
    net = toy.net()
    direction = (net[1].weight[0] - net[1].weight[1]).sign().view(1, 1, 6, 6) * (2 * y - 1).view(-1, 1, 1, 1)
    return (net(transform((x + EPS * direction).clamp(0, 1))).argmax(1) == y).tolist()


@pytest.mark.parametrize("transform", [*IDENTITIES.values(), torch.sqrt], ids=[*IDENTITIES, "infinite"])
@pytest.mark.parametrize("attack", [None, FGSM(), PGD(steps=10)], ids=str)
def test_robust_samples_match_the_closed_form(transform, attack):
    (x, y), net, threat = create_samples(), toy.net(), feint.Linf(EPS)
    job = (lambda x: net(transform(x)), (x, y), threat)
    result = feint.evaluate(*job, effort="quick") if attack is None else feint.attack(*job, attack)
    expected = compute_robust_mask(x, y, transform)
    assert 0 < sum(expected) < len(x)
    assert (result.rows.robust[:, -1] == 1).tolist() == expected


def create_views(net, x):
    model = Model(net).bind(x, 2)
    with model.borrowed():
        return Views(model, x, feint.Linf(EPS))


def test_a_singularity_is_found_where_no_sample_is_near_it():
    net = toy.net()
    views = create_views(lambda x: net(IDENTITIES["sqrt"](x)), toy.samples(8)[0])
    corner = torch.zeros(1, 1, 6, 6)
    for oracle in (views.plain, views.precise):
        scores, gradient = oracle.gradient(corner, lambda scores, rows: scores[:, 0])
        torch.testing.assert_close(scores, net(corner))
        torch.testing.assert_close(gradient.flatten(), net[1].weight[0])
    assert views.precise is not views.plain


@pytest.mark.parametrize("transform", [nn.Identity(), lambda x: (x + 1).sqrt()])
def test_a_smooth_model_is_not_wrapped(transform):
    net = toy.net()
    views = create_views(lambda x: net(transform(x)), create_samples()[0])
    assert not any(isinstance(oracle.forward, InteriorGradient) for oracle in (views.plain, views.precise))


def test_a_segmenter_matches_the_closed_form():
    def compute_logits(images):
        brightness = IDENTITIES["sqrt"](images).mean(1, keepdim=True)
        return torch.cat([EPS / 2 - brightness, brightness - EPS / 2], 1)

    data = [torch.zeros(3, 8, 8)], [torch.zeros(8, 8, dtype=torch.long)]
    accuracy = feint.evaluate(compute_logits, data, feint.Linf(EPS), effort="quick").measures["Pixel accuracy"]
    assert (accuracy.clean, *accuracy.attacked) == (1, 0)
