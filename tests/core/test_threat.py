"""Budgets hold exactly, in every type and on the 8-bit grid."""

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, minimize

from feint import L0, L1, L2, InputError, Linf, Pixels
from feint.core.random import Random
from feint.core.threat import format_budget

BOUNDS = (0.0, 1.0)


def pair(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    origin = torch.randint(0, 256, (16, 3, 9, 9), generator=generator) / 255
    return origin + torch.randn(origin.shape, generator=generator), origin.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("threat", [Linf(8 / 255), Linf(0.3), L2(0.5), L2(3), L1(12)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_settled_input_is_within_the_budget_and_uses_it(threat, dtype, seed):
    x, origin = pair(seed, dtype)
    settled = threat.settle(x.to(torch.promote_types(dtype, torch.float32)), origin, BOUNDS)
    assert settled.dtype == dtype and settled.min() >= 0 and settled.max() <= 1
    assert (threat.size(settled.double() - origin.double()) <= threat.eps).all()
    assert (threat.size(settled - origin) <= threat.eps).all()
    assert (threat.size(settled.double() - origin.double()) > 0.9 * threat.eps).all()


@pytest.mark.parametrize(
    "threat", [Linf(8 / 255, levels=256), Linf(0.1, levels=256), L2(0.5, levels=256), L1(3, levels=256)], ids=str
)
def test_a_settled_input_on_the_grid_survives_8_bits(threat):
    x, origin = pair(0)
    settled = threat.settle(x, origin, BOUNDS)
    assert torch.equal((settled * 255).round().byte() / 255, settled)
    steps = threat.size((settled * 255).round().double() - (origin * 255).round().double())
    assert (steps <= threat.eps * 255 + 1e-9).all() and (steps > 0.95 * threat.eps * 255).all()


@pytest.mark.parametrize("threat", [Linf(0.1), L2(1.0), L1(4), L0(5), Pixels(5)], ids=str)
def test_an_allowed_input_is_its_own_projection(threat):
    x, origin = pair(1)
    region = threat.region(origin, BOUNDS)
    once = threat.project(x, region, BOUNDS)
    assert torch.allclose(threat.project(once, region, BOUNDS), once, atol=1e-6)
    assert not threat.contains(x, origin, BOUNDS).any()
    assert not threat.contains(origin * torch.nan, origin, BOUNDS).any()


@pytest.mark.parametrize(("threat", "dual"), [(Linf(1), 1), (L2(1), 2), (L1(1), torch.inf)])
def test_the_steepest_step_gains_the_dual_norm(threat, dual):
    gradient, _ = pair(2)
    gained = (threat.steepest(gradient) * gradient).flatten(1).sum(1)
    assert torch.allclose(gained, gradient.flatten(1).norm(dual, 1))


@pytest.mark.parametrize("threat", [Linf(1), L2(1), L1(1)], ids=str)
def test_noise_is_uniform_in_the_ball(threat):
    noise = threat.noise(Random(np.arange(20_000), torch.device("cpu")), torch.Size([3]))
    assert threat.size(noise).max() <= 1
    assert (threat.size(noise) < 0.5).float().mean() == pytest.approx(1 / 8, abs=0.01)


@pytest.mark.parametrize("eps", [-0.1, float("nan"), float("inf"), "8/255"])
def test_a_bad_budget_is_refused(eps):
    with pytest.raises(InputError, match="8/255"):
        Linf(eps)


def test_budgets_are_written_as_people_write_them():
    assert [format_budget(eps) for eps in (8 / 255, 0.25 / 255, 0.3, 0.05 * 3, 0, 1.5)] == [
        *("8/255", "0.25/255", "0.3", "0.15", "0", "1.5")
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_l1_projection_is_the_nearest_allowed_point(seed):
    x, origin = (values[:, 0, 0].double() for values in pair(seed))
    projected = L1(1.5).project(x, L1(1.5).region(origin, BOUNDS), BOUNDS)
    for point, start, ours in zip(x.numpy(), origin.numpy(), projected.numpy(), strict=True):
        signs = np.sign(point - start)
        best = minimize(
            lambda z, point=point: np.sum((z - point) ** 2),
            start,
            bounds=[(s, 1) if sign > 0 else (0, s) for s, sign in zip(start, signs, strict=True)],
            constraints=LinearConstraint(signs, ub=1.5 + signs @ start),
        )
        assert np.allclose(ours, best.x, atol=5e-3)


@pytest.mark.parametrize("levels", [None, 256])
@pytest.mark.parametrize("ball", [L0, Pixels])
def test_sparse_threats_change_just_their_count(ball, levels):
    x, origin = pair(0)
    threat = ball(7, levels=levels)
    settled = threat.settle(x, origin, BOUNDS)
    changed = settled != origin
    assert ((changed.any(1) if ball is Pixels else changed).flatten(1).sum(1) == 7).all()
    assert (threat.distance(settled, origin, BOUNDS) == 7).all()
    with pytest.raises(InputError, match="count"):
        ball(0.5)


@pytest.mark.parametrize("eps", [8 / 255, 0.3, 1e-4, 0.7])
@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-3.0, 5.0)])
def test_the_linf_box_is_the_widest_that_holds(eps, bounds):
    x = torch.cat([torch.arange(256) / 255, torch.rand(9000, generator=torch.Generator().manual_seed(0)) ** 4])
    x = (bounds[0] + x * (bounds[1] - bounds[0]))[:, None]
    region = Linf(eps).region(x, bounds)
    for face, outwards in ((region.low, -torch.inf), (region.high, torch.inf)):
        assert Linf(eps).contains(face, x, bounds).all()
        assert torch.equal(Linf(eps).settle(face, x, bounds), face)
        assert not Linf(eps * (1 - 2e-7)).contains(face.nextafter(torch.tensor(outwards)), x, bounds).any()
