"""`Pixels` counts pixels in every image layout."""

from dataclasses import fields

import pytest
import torch
import toy

import feint
from feint.attacks import METHODS

BUDGET = 2
SHORT_SETTINGS = {"steps": 30, "queries": 200, "rounds": 2}
ATTACKS = [
    method(**{field.name: SHORT_SETTINGS[field.name] for field in fields(method) if field.name in SHORT_SETTINGS})
    for method in METHODS.values()
    if "Pixels" in method.norms
]


def create_job(layout):
    """A linear model of images in `layout`, its data, and the function that converts them to (N, C, H, W)."""
    channels = 1 if layout == "NHW" else 3
    net = toy.net(channels=channels)
    x, y = toy.samples(16, net, channels)
    x = (2.5 * x - 0.75).clamp(0, 1)  # a higher contrast gives wider margins
    x = x[:, 0] if layout == "NHW" else x.movedim(1, -1).contiguous()

    def convert_layout(images):
        assert images.shape[1:] == x.shape[1:]
        return images[:, None] if layout == "NHW" else images.movedim(-1, 1)

    return lambda images: net(convert_layout(images)), (x, y), convert_layout


@pytest.mark.parametrize("layout", ["NHW", "NHWC"])
def test_evaluate_matches_the_closed_form(layout):
    model, (x, y), convert_layout = create_job(layout)
    images = convert_layout(x)
    weight = toy.net(channels=images.shape[1])[1].weight
    slopes = (weight[0] - weight[1]).view(images.shape[1:]) * (2 * y - 1).view(-1, 1, 1, 1)
    gains = torch.maximum(slopes * (1 - images), -slopes * images).sum(1).flatten(1).topk(1).values.sum(1)
    expected = model(x).diff()[:, 0] * (2 * y - 1) > gains
    result = feint.evaluate(model, (x, y), feint.Pixels(1), effort="quick")
    assert expected.any()
    assert (result.rows.robust[:, -1] == 1).tolist() == expected.tolist()


@pytest.mark.parametrize("layout", ["NHW", "NHWC"])
@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.name)
def test_attacks_change_at_most_the_budget(attack, layout):
    model, (x, y), convert_layout = create_job(layout)
    result = feint.attack(model, (x, y), feint.Pixels(BUDGET), attack)
    assert convert_layout(result.adversarial != x).any(1).flatten(1).sum(1).max() <= BUDGET
    assert result.robust_accuracy < result.clean_accuracy
