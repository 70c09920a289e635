import pytest
import torch
from torch.nn import functional

from feint.core.goal import Goal
from feint.core.losses import cross_entropy, dlr, margin

SCORES = torch.tensor([[4.0, 3.0, 1.0, 0.0]])


def slope(loss, scores):
    scores = scores.clone().requires_grad_()
    return torch.autograd.grad(loss(scores).sum(), scores)[0]


def test_worked_examples():
    leave, reach = Goal(torch.tensor([0])), Goal(torch.tensor([2]), targeted=True)
    assert (margin(SCORES, leave), margin(SCORES, reach)) == (-1, -3)
    assert dlr(SCORES, leave).item() == pytest.approx(-1 / 3)
    assert dlr(SCORES, reach).item() == pytest.approx(-3 / 3.5)
    assert dlr(SCORES[:, :2], leave) == -1


def test_cross_entropy_has_the_usual_direction_and_does_not_saturate():
    goal = Goal(torch.tensor([0]))
    ours = slope(lambda s: cross_entropy(s, goal), SCORES)
    usual = slope(lambda s: functional.cross_entropy(s, goal.classes), SCORES)
    assert torch.allclose(functional.normalize(ours), functional.normalize(usual))
    assert slope(lambda s: cross_entropy(s, goal), 1000 * SCORES).tolist() == [[-1, 1, 0, 0]]


@pytest.mark.parametrize("classes", [3, 4])
def test_dlr_pulls_up_a_target_in_third_place(classes):
    goal = Goal(torch.tensor([2]), targeted=True)
    assert slope(lambda s: dlr(s, goal), SCORES[:, :classes])[0, 2] > 0.1
