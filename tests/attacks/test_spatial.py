"""The contract of attacks that hand in parameters."""

import itertools

import numpy as np
import pytest
import torch
from attacks.bench import Linear, searched, solve

import feint
from feint import Flow, Patch, Rotation, demo
from feint.attacks import FlowRS, PatchPGD, PatchRS, SpatialGrid, SpatialSearch, StAdv
from feint.core.imaging import roughness
from feint.core.model import Model
from feint.evaluation.composite.solvers import TransformationAttack

CASES = [
    (SpatialGrid(9, 3), Rotation(180, 1)),
    (SpatialSearch(5, 3, 64), Rotation(180, 1)),
    (StAdv(20), Flow(1)),
    (FlowRS(150), Flow(1)),
    (PatchPGD(4, 4), Patch(2)),
    (PatchRS(150), Patch(("#.", "##"))),
    (PatchPGD(4, 6), Patch(2, degrees=45, zoom=0.3)),
    (PatchRS(150), Patch(3, at=(1, 1), degrees=45)),
]
cases = pytest.mark.parametrize(("attack", "threat"), CASES, ids=[attack.name for attack, _ in CASES])


@cases
@pytest.mark.parametrize("targeted", [False, True])
def test_it_succeeds_where_that_is_easy(attack, threat, targeted):
    net = Linear((3, 6, 6))
    x, y = net.samples()
    state = torch.get_rng_state()
    result = feint.attack(net, (x, y), threat, attack, target=(y + 1) % 3 if targeted else None)
    answers = net(result.adversarial).argmax(1)
    assert (result.status == "broken").all() and ((answers == (y + 1) % 3) if targeted else (answers != y)).all()
    assert net.weight.grad is None and net.training and torch.equal(state, torch.get_rng_state())


@cases
def test_it_reports_its_passes_and_its_parameters(attack, threat):
    net = Linear((3, 6, 6))
    x, y = net.samples()
    found = searched(net, x, y, threat, attack, stop_early=False)
    assert (found.forward.sum(), found.backward.sum()) == (sum(map(len, net.seen)), net.backward)
    assert found.forward.max() <= getattr(attack, "queries", np.inf) or isinstance(attack, SpatialSearch)
    assert torch.allclose(threat.render(x, found.parameters, (0, 1)), found.x, atol=1e-6)


@cases
def test_batch_size_and_order_change_nothing(attack, threat):
    net = Linear((3, 6, 6))
    x, y = net.samples()
    whole, small = (TransformationAttack(Model(net).bind(x), threat, attack, x, 0, {"batch": n}) for n in (256, 5))
    order = np.arange(len(x))[::-1].copy()
    assert torch.equal(solve(whole, x, y).adversarial[order], solve(small, x[order], y[order], index=order).adversarial)


def test_the_grid_is_exhaustive():
    net, (x, y), threat = demo.robust_model(), (part[:40] for part in demo.digits()), Rotation(20, 2)
    holds = net(x).argmax(1) == y
    for point in itertools.product((-1, -0.5, 0, 0.5, 1), (-1, 0, 1), (-1, 0, 1)):
        holds &= net(threat.render(x, torch.tensor(point).float().expand(40, -1), (0, 1))).argmax(1) == y
    result = feint.attack(lambda x: net(x).argmax(1), (x, y), threat, SpatialGrid(5, 3))
    assert (result.status == "unbroken").tolist() == holds.tolist() and 0 < holds.sum() < 35


def test_stadv_finds_smoother_flows_with_its_penalty():
    net, (x, y) = demo.plain_model(), (part[:12] for part in demo.digits())
    smooth, free = (searched(net, x, y, Flow(2), StAdv(60, smoothness=weight)) for weight in (0.05, 0))
    assert (smooth.gain > 0).all() and (free.gain > 0).all()
    smooth, free = (roughness(found.parameters.view(-1, 2, 28, 28)).mean() for found in (smooth, free))
    assert smooth < 0.8 * free
