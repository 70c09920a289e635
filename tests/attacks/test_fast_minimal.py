"""FMN, DDN, sigma-zero, PDPGD and FAB, and the projections behind them."""

import numpy as np
import pytest
import torch
from attacks.bench import Linear, attacked, searched
from scipy.optimize import linprog

import feint
from feint import L0, L1, L2, Linf, demo
from feint.attacks import DDN, FAB, FMN, PDPGD, SigmaZero
from feint.attacks.minimal.planes import to_plane
from feint.core.errors import InputError

# adv-lib's median on the first 24 digits and the robust demo model, at the same steps. Its FMN has the best of
# the step sizes 1, 10 and 100.
ADV_LIB = [
    (FMN(100), Linf(), 0.2973),
    (FMN(100), L2(), 2.375),
    (FMN(100), L1(), 12.74),
    (FMN(100), L0(), 27),
    (DDN(100), L2(), 2.585),
    (SigmaZero(100), L0(), 16),
    (PDPGD(100), Linf(), 0.4566),
    (PDPGD(100), L2(), 4.669),
    (PDPGD(100), L1(), 69.21),
    (PDPGD(100), L0(), 268),
    (FAB(20), Linf(), 0.3274),
    (FAB(20), L2(), 2.693),
    (FAB(20), L1(), 29.6),
]


def label(value):
    return getattr(value, "name", None) or str(value)


@pytest.mark.parametrize(("attack", "threat", "theirs"), ADV_LIB, ids=label)
def test_the_median_distance_is_no_larger_than_adv_libs(attack, threat, theirs):
    x, y = (part[:24] for part in demo.digits())
    slack = 1.08 if attack.name == "FAB" else 1.01  # the same algorithm, but its 20 steps have not settled
    assert np.median(feint.attack(demo.robust_model(), (x, y), threat, attack).rows.distance) <= slack * theirs


@pytest.mark.parametrize("attack", [FMN(30), DDN(30), PDPGD(30), SigmaZero(30)], ids=label)
def test_steps_bound_the_passes(attack):
    net = Linear()
    found = searched(net, *net.samples(), L0() if attack.name == "SigmaZero" else L2(), attack)
    assert found.forward.max() <= 30 and found.backward.max() <= 29 and found.distance.isfinite().all()


def test_haste_saves_passes_and_loses_no_distance():
    net = Linear()
    x, y = net.samples()
    patient, hasty = (searched(net, x, y, L2(), FMN(haste=haste)) for haste in (1, 5))
    assert (patient.forward == 100).all() and hasty.forward.max() < 50
    assert (hasty.distance < 1.01 * patient.distance).all()


class Plateau(Linear):
    """No gradient anywhere near the samples."""

    def forward(self, x):
        return super().forward(x.where((x - 0.5).abs().amax((1, 2, 3), keepdim=True) > 0.2, x.detach()))


@pytest.mark.parametrize(
    ("attack", "threat"),
    [(FMN(), Linf()), (FMN(), L1()), (DDN(), L2()), (PDPGD(50), L2()), (SigmaZero(50), L0()), (FAB(10), L2())],
    ids=label,
)
def test_a_warm_start_finds_what_gradients_cannot(attack, threat):
    net = Plateau(classes=2)
    x, y = net.samples()
    normals = (net.weight[1 - y] - net.weight[y]).detach().view_as(x)
    start = (normals > 0).float()
    assert searched(net, x, y, threat, attack).distance.isinf().all()
    warm = searched(net, x, y, threat, attack, state={"start": start})
    assert (warm.distance < 0.6 * threat.size(start - x)).all() and (net(warm.x).argmax(1) != y).all()


@pytest.mark.parametrize("attack", [FAB(20), FAB(20, rivals=7), FAB(10, restarts=3, candidates=9)], ids=str)
def test_fab_finds_the_nearest_of_many_classes(attack):
    net = Linear(classes=8)
    x, y = net.samples(24)
    assert np.allclose(attacked(net, x, y, L2(), attack).rows.distance, net.nearest(x, y, "L2"), rtol=0.01)


def test_fabs_cost_does_not_grow_with_the_classes():
    net = Linear(classes=1000)
    assert (searched(net, *net.samples(4), L2(), FAB(10)).backward == 9 + 2 * 9).all()


def planes(count=8, entries=60):
    """Points with entries on the bounds, and planes of both signs that are within their reach."""
    generator = torch.Generator().manual_seed(0)
    point = (1.4 * torch.rand(count, entries, generator=generator) - 0.2).clamp(0, 1).double()
    normal = torch.randn(count, entries, generator=generator).double()
    return point, normal, torch.linspace(-12, 12, count).double()


@pytest.mark.parametrize("threat", [Linf(), L1()], ids=str)
def test_the_step_to_a_plane_is_that_of_a_linear_program(threat):
    point, normal, gap = planes()
    step = to_plane(threat, point, normal, gap, (0, 1))
    eye = np.eye(point.shape[1])
    caps = eye if threat.norm == "L1" else np.ones((len(eye), 1))
    for row in range(len(point)):
        best = linprog(
            np.r_[np.zeros(len(eye)), np.ones(caps.shape[1])],
            np.block([[eye, -caps], [-eye, -caps]]),
            np.zeros(2 * len(eye)),
            [np.r_[normal[row].numpy(), np.zeros(caps.shape[1])]],
            [float(gap[row])],
            [(-value, 1 - value) for value in point[row].tolist()] + [(0, None)] * caps.shape[1],
        )
        assert float(threat.size(step)[row]) == pytest.approx(best.fun, rel=1e-3)


@pytest.mark.parametrize("threat", [Linf(), L2(), L1()], ids=str)
def test_the_step_lands_on_the_plane_or_in_the_nearest_corner(threat):
    point, normal, gap = planes()
    step = to_plane(threat, point, normal, gap, (0, 1))
    assert torch.allclose((step * normal).sum(1), gap, rtol=1e-3)
    assert torch.allclose((point + step).clamp(0, 1), point + step)
    corner = point + to_plane(threat, point, normal, 1e4 * gap, (0, 1))
    assert torch.allclose(corner, (normal * gap[:, None] > 0).double())


@pytest.mark.parametrize(
    ("method", "bad"), [(FMN, {"gamma": 1.0}), (DDN, {"gamma": "a"}), (PDPGD, {"haste": 0}), (FAB, {"rivals": 0})]
)
def test_bad_parameters_are_refused_by_name(method, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        method(**bad)


@pytest.mark.parametrize("threat", [L1(), L2(), Linf()], ids=str)
def test_fab_gets_to_a_target_where_boundaries_meet(threat):
    x, y = (part[:40] for part in demo.digits())
    assert np.isfinite(
        feint.attack(demo.plain_model(), (x, y), threat, FAB(50), target=(y + 3) % 10).rows.distance
    ).all()
