"""Sparse-RS, OnePixel, NES and SPSA, and all of them and Square under a mask."""

import numpy as np
import pytest
import torch
from attacks.bench import Linear, searched
from torch.nn.functional import cosine_similarity

from feint import demo
from feint.attacks import NES, SPSA, NESTopK, OnePixel, Run, SparseRS, Square
from feint.attacks.scores.estimates import estimate
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.losses import margin
from feint.core.model import Model
from feint.core.norms import L0, L1, L2, Linf, Pixels
from feint.core.oracle import Oracle


def unbreakable(shape):
    net = Linear(shape, shift=torch.tensor([100.0, 0, 0]))
    return net, *net.samples(1)


@pytest.mark.parametrize("queries", [1, 2, 3, 4, 53, 300])
@pytest.mark.parametrize(
    ("method", "threat"), [(NES, Linf(0.1)), (SPSA, L2(0.1)), (SparseRS, L0(3)), (OnePixel, Pixels(2))]
)
def test_it_spends_most_of_its_queries_and_never_more(method, threat, queries):
    net, x, y = unbreakable((3, 4, 4))
    found = searched(net, x, y, threat, method(queries))
    assert max(0.8 * queries - 2, 1) <= sum(map(len, net.seen)) == found.forward <= queries


@pytest.mark.parametrize("method", [SparseRS, OnePixel])
@pytest.mark.parametrize("threat", [L0(1), L0(7), Pixels(1), Pixels(7), Pixels(99)], ids=str)
def test_no_query_changes_more_than_k_pixels_and_every_one_is_reachable(method, threat):
    net, x, y = unbreakable((3, 3, 4))
    searched(net, x, y, threat, method(800))
    changes = torch.cat(net.seen) - x
    assert min(threat.eps, 8) <= threat.size(changes).max() <= threat.eps
    assert (changes != 0).any(0).all()


def test_sparse_rs_sets_out_from_a_given_start():
    net, x, y = unbreakable((3, 6, 6))
    start = x.clone()
    start[..., 2, 1:4] = 0.25
    searched(net, x, y, Pixels(5), SparseRS(2), state={"start": start})
    assert torch.equal(net.seen[0], start)
    assert 1 <= Pixels().size(net.seen[1] - start) <= 2


@pytest.mark.parametrize("kind", ["normal", "signs"])
def test_the_estimate_points_along_the_gradient(kind):
    net = Linear(classes=2)
    x, y = net.samples(4)
    run = Run(Oracle.exact(Model(net).bind(x)), Linf(0.1), x, Goal(y), np.arange(4))
    run.state.point = x
    gradient = estimate(run, margin, kind, torch.full((4,), 0.01), torch.tensor([400, 400, 400, 0]))
    alike = cosine_similarity(gradient.flatten(1), net.weight[1 - y] - net.weight[y])
    assert (alike[:3] > 0.95).all() and not gradient[3].any()
    assert run.found.forward.tolist() == [800, 800, 800, 0]


@pytest.mark.parametrize("top", [1, 2])
def test_nes_top_k_reads_nothing_of_the_other_classes(top):
    net = Linear(classes=6)
    x, y = net.samples(6)

    def shuffled(x):
        """The same top scores, with the others in reverse order."""
        scores = net(x)
        values, classes = scores.sort(1, descending=True)
        return scores.scatter(1, classes[:, top:], values[:, top:].flip(1))

    goal = Goal(y)
    attack = NESTopK(600, top=top)
    assert torch.allclose(attack._value(net(x), goal), attack._value(shuffled(x), goal), atol=1e-5)
    distance = searched(shuffled, x, y, L2(), attack).distance
    assert (distance / net.nearest(x, y, "L2")).median() < 1.5


@pytest.mark.parametrize(
    ("attack", "threat"),
    [(NES(1500), Linf(0.2)), (SPSA(1500, 64), Linf(0.2)), (SparseRS(400), L0(20)), (OnePixel(3000), Pixels(20))],
    ids=str,
)
def test_it_breaks_most_digits_on_a_plain_model(attack, threat):
    x, y = (part[:8] for part in demo.digits())
    assert (searched(demo.plain_model(), x, y, threat, attack).gain > 0).sum() >= 6


@pytest.mark.parametrize(
    ("method", "name"), [(NES, "smoothing"), (SPSA, "probes"), (NESTopK, "top"), (OnePixel, "population")]
)
def test_bad_parameters_are_refused(method, name):
    with pytest.raises(InputError, match=name):
        method(**{name: 0})


@pytest.mark.parametrize(
    ("attack", "ball", "eps"),
    [
        *((Square(300), *budget) for budget in ((Linf, 0.05), (L2, 0.2), (L1, 0.3))),
        *((method(300, 20), L2, 0.2) for method in (NES, SPSA)),
        *((method(300), ball, 2) for method in (SparseRS, OnePixel) for ball in (L0, Pixels)),
    ],
)
def test_under_a_small_mask_it_gains_most_of_what_the_mask_allows(attack, ball, eps):
    net, x = Linear((3, 24, 24), 2, shift=torch.tensor([100.0, 0])), torch.full((6, 3, 24, 24), 0.5)
    mask = torch.zeros(24, 24)
    mask[19:22, 3:6] = 1
    slope = ((net.weight[1] - net.weight[0]).detach().view(3, 24, 24) * mask).abs()
    most = {
        Linf: eps * slope.sum(),
        L2: eps * slope.norm(),
        L1: eps * slope.max(),
        L0: slope.flatten().topk(2).values.sum() / 2,
        Pixels: slope.sum(0).flatten().topk(2).values.sum() / 2,
    }[ball]
    found = searched(net, x, torch.zeros(6, dtype=torch.long), ball(eps, mask=mask), attack)
    assert 0.75 < (found.gain.mean() + 100) / most < 1.001
