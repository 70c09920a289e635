"""Boundary, HopSkipJump, RayS and NES from labels."""

import numpy as np
import pytest
import torch
from attacks.bench import Linear, attacked, searched, solve, solver_for

from feint import demo
from feint.attacks import Boundary, HopSkipJump, NESLabelOnly, NESTopK, RayS, Run
from feint.core.norms import L2, Linf

CASES = [(Boundary, L2), (HopSkipJump, L2), (HopSkipJump, Linf), (RayS, Linf), (NESLabelOnly, Linf)]


@pytest.mark.parametrize("levels", [None, 256])
@pytest.mark.parametrize("queries", [1, 2, 9, 40, 150])
@pytest.mark.parametrize(("method", "ball"), [*CASES, (NESTopK, L2)])
def test_it_never_exceeds_its_queries(method, ball, queries, levels):
    net = Linear()
    x, y = net.samples(1)
    found = searched(net, x, y, ball(levels=levels), method(queries), state={"start": 1 - x})
    assert max(queries - 25, 1) <= sum(map(len, net.seen)) == found.forward <= queries


@pytest.mark.parametrize(("method", "ball"), CASES)
def test_it_sees_only_labels(method, ball):
    net = Linear()
    x, y = net.samples(6)
    with_scores, without = (searched(model, x, y, ball(), method(200)) for model in (net, net.labels))
    assert torch.equal(with_scores.x, without.x) and with_scores.distance.isfinite().all()


def island(x):
    """Class 1 only within 0.05 of 0.4 in every entry, where neither noise nor a corner lands."""
    return ((x - 0.4).abs().amax(1) < 0.05).long()


@pytest.mark.parametrize("method", [HopSkipJump, RayS, NESLabelOnly])
def test_a_given_start_reaches_a_class_that_noise_does_not(method):
    x, y = torch.full((1, 12), 0.7), torch.tensor([0])
    assert searched(island, x, y, Linf(), method(100)).distance.isinf()
    found = searched(island, x, y, Linf(), method(300), state={"start": x - 0.3})
    assert found.distance.item() == pytest.approx(0.25, abs=0.01)


def test_it_takes_the_given_start_where_that_is_nearer_than_noise():
    x, y = torch.full((1, 12), 0.5), torch.tensor([0])

    def model(x):
        return island(x) | ((x - 0.5).abs().amax(1) > 0.3)

    assert searched(model, x, y, Linf(), HopSkipJump(200)).distance >= 0.3
    assert searched(model, x, y, Linf(), HopSkipJump(200), state={"start": x - 0.1}).distance < 0.06


def test_rays_comes_nearer_than_hopskipjump_in_linf():
    net, (x, y) = demo.plain_model(), (part[:9] for part in demo.digits())
    rays, hop = (attacked(net, x, y, Linf(), method(1000)).rows.distance for method in (RayS, HopSkipJump))
    assert torch.tensor(rays).median() < 0.9 * torch.tensor(hop).median()


@pytest.mark.parametrize("method", [HopSkipJump, NESLabelOnly])
def test_it_holds_one_batch_of_probes_at_a_time(method, monkeypatch):
    net, sizes, score = Linear(), [], Run.score
    x, y = net.samples(4)
    monkeypatch.setattr(Run, "score", lambda run, x, **how: sizes.append(x.shape) or score(run, x, **how))
    searched(net, x, y, L2(), method(queries=1100, probes=1000))
    assert max(rows * probes for rows, probes, *_ in sizes) == 256


def test_hopskipjump_starts_from_another_sample_where_noise_fails_and_says_when_there_is_none():
    spot = torch.linspace(0, 1, 64)

    def model(x):
        return ((x - spot).norm(dim=1) < 0.5).long()

    x, y, targets = torch.stack([1 - spot, spot]), torch.tensor([0, 1]), torch.tensor([1, 1])
    solver = solver_for(model, x, L2(), HopSkipJump(queries=200))
    distance = solve(solver, x, y, targets).rows.distance[0]
    assert distance == pytest.approx(float((1 - 2 * spot).norm()) - 0.5, rel=0.02)
    assert not any("could not attack" in note for note in solver.notes)
    assert solve(solver, x[:1], y[:1], targets[:1]).rows.status == ["unbroken"]
    assert "could not attack" in solver.notes[-1]


# Foolbox's median on these digits at 944 to 1,000 queries, setting out from the nearest digit of another class.
@pytest.mark.parametrize(
    ("method", "ball", "theirs"), [(Boundary, L2, 4.078), (HopSkipJump, L2, 3.229), (HopSkipJump, Linf, 0.1743)]
)
def test_the_median_distance_is_no_larger_than_foolboxs(method, ball, theirs):
    net, (x, y) = demo.plain_model(), (part[:16] for part in demo.digits())
    assert np.median(attacked(net, x, y, ball(), method(1000)).rows.distance) <= 1.01 * theirs


@pytest.mark.parametrize(("method", "queries"), [(RayS, 200), (HopSkipJump, 600)])
def test_under_a_small_mask_it_comes_near_the_smallest_change_that_the_mask_allows(method, queries):
    net, x = Linear((3, 24, 24), 2, shift=torch.tensor([1.0, 0])), torch.full((6, 3, 24, 24), 0.5)
    mask = torch.zeros(24, 24)
    mask[19:22, 3:6] = 1
    nearest = 1 / float(((net.weight[1] - net.weight[0]).detach().view(3, 24, 24) * mask).abs().sum())
    found = searched(net, x, torch.zeros(6, dtype=torch.long), Linf(nearest / 2, mask=mask), method(queries))
    assert 0.999 < found.distance.mean() / nearest < 1.25
