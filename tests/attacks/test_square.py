import pytest
import torch
from attacks.bench import Linear, searched

from feint.attacks import Square
from feint.core.norms import L1, L2, Linf

THREATS = pytest.mark.parametrize("threat", [Linf(0.01), L2(0.1), L1(0.5)], ids=str)


def unmoved(shape):
    """A model that ignores its input, so that every candidate is the start with one change."""
    net = Linear(shape, scale=0, shift=torch.tensor([1.0, 0, 0]))
    return net, *net.samples(1)


@THREATS
def test_it_makes_one_query_a_step_and_no_more_than_its_queries(threat):
    net, x, y = unmoved((3, 8, 8))
    assert searched(net, x, y, threat, Square(queries=37)).forward == 37
    assert len(net.seen) == 37
    assert threat.size(torch.cat(net.seen) - x).max() <= threat.eps * (1 + 1e-4)


@THREATS
@pytest.mark.parametrize("shape", [(11,), (2, 13), (3, 6, 9), (2, 3, 4, 5)], ids=str)
def test_every_entry_is_reachable(threat, shape):
    net, x, y = unmoved(shape)
    searched(net, x, y, threat, Square(queries=600))
    start, *candidates = net.seen
    assert ((torch.cat(candidates) - start).abs() > 1e-3).any(0).all()


def test_no_query_in_linf_is_spent_on_the_point_in_hand():
    net, x, y = unmoved((1, 6, 6))
    searched(net, x, y, Linf(0.1), Square(queries=100))
    assert not any(torch.equal(net.seen[0], candidate) for candidate in net.seen[1:])


def test_it_sets_out_from_a_given_start():
    net, x, y = unmoved((1, 10, 10))
    searched(net, x, y, Linf(0.1), Square(queries=9, fraction=0.01), state={"start": x + 0.05})
    assert [int((query != x + 0.05).sum()) for query in net.seen] == [0] + [1] * 8
