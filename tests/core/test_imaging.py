from dataclasses import fields

import numpy as np
import pytest
import torch

from feint import InputError
from feint.core.imaging import Camera, Placement, place, roughness, unprintability
from feint.core.random import Random

GENERATOR = torch.Generator().manual_seed(0)
IMAGES, PATCH = torch.rand(40, 3, 12, 17, generator=GENERATOR), torch.rand(3, 4, 5, generator=GENERATOR)


def streams(rows):
    return Random(np.asarray(rows), torch.device("cpu"))


def test_a_patch_that_is_not_turned_is_pasted_on_whole_pixels():
    mask = torch.ones(4, 5).triu()
    rows = torch.arange(40.0)
    at = Placement(rows % 9 - 4, rows % 13 - 6, torch.zeros(40), torch.ones(40))
    expected = IMAGES.clone()
    for image, top, left in zip(expected, (at.y + 4).int(), (at.x + 6).int(), strict=True):
        image[:, top : top + 4, left : left + 5].lerp_(PATCH, mask)
    assert torch.allclose(place(IMAGES, PATCH, mask, at), expected, atol=1e-5)


def test_a_quarter_turn_is_anticlockwise():
    at = Placement(*torch.tensor([[0.5], [0.5], [90], [1]]))
    placed = place(IMAGES[:1], PATCH, torch.ones(4, 5), at)
    assert torch.allclose(placed[0, :, 4:9, 7:11], PATCH.rot90(1, (1, 2)), atol=1e-5)


def test_a_turned_and_scaled_patch_keeps_its_area_and_has_a_gradient():
    at = Placement(*(torch.linspace(*ends, 40) for ends in ((-5, 5), (9, -9), (-180, 180), (0.7, 2))))
    patch = torch.ones(1, 8, 10, requires_grad=True)
    area = place(torch.zeros(40, 1, 40, 50), patch, torch.ones(8, 10), at).sum((1, 2, 3))
    assert torch.allclose(area, 80 * at.scale**2, rtol=0.05)
    assert (torch.autograd.grad(area.sum(), patch)[0] > 0).all()


def test_a_photograph_belongs_to_its_row_and_scales_with_the_bounds():
    photos = Camera()(IMAGES, streams(range(40)))
    assert torch.allclose(photos[[7, 2]], Camera()(IMAGES[[7, 2]], streams([7, 2])), atol=1e-6)
    assert torch.allclose(photos * 2 - 1, Camera()(IMAGES * 2 - 1, streams(range(40)), (-1, 1)), atol=1e-5)
    assert photos.min() >= 0 and photos.max() <= 1


def test_each_effect_of_the_camera_acts_alone():
    off = {field.name: 0 for field in fields(Camera)}
    assert torch.allclose(Camera(**off)(IMAGES, streams(range(40))), IMAGES, atol=1e-5)
    for name in off:
        assert (Camera(**off | {name: 0.4})(IMAGES, streams(range(40))) - IMAGES).abs().max() > 0.01
    with pytest.raises(InputError, match="noise"):
        Camera(noise=8)


def test_penalties_match_worked_examples():
    patch = torch.tensor([[[0.1, 0.4], [0.5, 0.9]]])
    assert roughness(patch) == pytest.approx((0.5 + 0.5 + 0.4) / 4, abs=1e-5)
    assert roughness(patch, torch.tensor([[1, 1], [0, 0]])) == pytest.approx(0.3 / 2, abs=1e-5)
    assert unprintability(patch) == pytest.approx(0.1 / 4, abs=1e-5)
    assert unprintability(patch[None], palette=torch.tensor([[0.0], [1.0]])) == pytest.approx(1.1 / 4, abs=1e-5)
    flat = torch.full((3, 2, 2), 0.5, requires_grad=True)
    assert torch.autograd.grad(roughness(flat) + unprintability(flat), flat)[0].isfinite().all()
