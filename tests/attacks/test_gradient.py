import pytest
import torch
from attacks.bench import Linear, attacked, searched

import feint
from feint import demo
from feint.attacks import APGD, BIM, FGSM, PGD, RFGSM, SLIDE, LeastLikely
from feint.attacks.box import unblocked
from feint.attacks.gradient.aim import Aimed, targeted_dlr
from feint.attacks.gradient.sparse import sparse_direction
from feint.core.errors import InputError
from feint.core.norms import L1, L2, Linf


@pytest.mark.parametrize(("threat", "dual"), [(Linf(0.01), 1), (L2(0.02), 2)], ids=str)
def test_fgsm_is_optimal_on_a_linear_binary_model(threat, dual):
    net = Linear(classes=2)
    x, y = net.samples()
    normal = (net.weight[0] - net.weight[1]).detach().norm(dual)
    best = (threat.eps - net.nearest(x, y, threat.norm)) * normal
    assert torch.allclose(searched(net, x, y, threat, FGSM()).gain, best, atol=1e-5)


def hill(x):
    """Class 1 comes nearest to winning where the first entry is 0.53."""
    return torch.stack([torch.ones(len(x)), -(x[:, 0] - 0.53).abs()], 1)


@pytest.mark.parametrize(("steps", "best"), [(1, 0.52), (2, 0.54), (3, 0.54)])
def test_the_best_iterate_is_returned_the_last_included(steps, best):
    x, y = torch.full((1, 2), 0.5), torch.tensor([0])
    found = searched(lambda x: hill(x - 0.005), x, y, Linf(0.1), BIM(steps, step_size=0.02))
    assert found.x[0].tolist() == pytest.approx([best, 0.5])


@pytest.mark.parametrize("method", [PGD, APGD])
def test_there_is_one_start_unless_asked_and_each_is_new(method):
    net = Linear()
    x, y = net.samples(1)
    assert searched(net, x, y, Linf(1e-4), method(steps=5)).backward == 5
    found = searched(net, x, y, Linf(1e-4), method(steps=5, restarts=3))
    assert (found.forward, found.backward) == (18, 15)
    assert len(torch.cat(net.seen[::6]).unique(dim=0)) == 3


def test_apgd_shrinks_its_step_to_reach_a_peak_inside_the_ball():
    x, y = torch.full((8, 2), 0.5), torch.zeros(8, dtype=torch.long)
    assert (searched(hill, x, y, Linf(0.3), APGD()).x[:, 0] - 0.53).abs().max() < 3e-3


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("classes", [2, 3, 4, 10])
@pytest.mark.parametrize("loss", ["ce", "dlr", "margin"])
def test_apgd_works_with_every_loss_and_few_classes(loss, classes, targeted):
    net = Linear(classes=classes, scale=1000)
    x, y = net.samples()
    targets = (y + 1) % classes if targeted else None
    assert (attacked(net, x, y, Linf(0.25), APGD(loss=loss), targets).rows.status == "broken").all()


def test_targeted_dlr_is_the_papers():
    scores, goal = torch.tensor([[4.0, 3.0, 1.0, 0.0]]), Aimed(torch.tensor([1]), aim=torch.tensor([2]))
    assert targeted_dlr(scores, goal).item() == pytest.approx(-(3 - 1) / (4 - (1 + 0) / 2))


@pytest.mark.parametrize("loss", ["ce", "dlr", "margin"])
def test_rivals_reach_a_class_that_the_runner_up_hides(loss):
    def net(x):
        one = torch.ones(len(x))
        return torch.stack([0 * one, -1 * one, -1e4 * (x.mean(1) - 0.41), -2e4 * one, -3e4 * one], 1)

    x, y = torch.full((4, 16), 0.5), torch.zeros(4, dtype=torch.long)
    broken = [searched(net, x, y, Linf(0.1), APGD(5, loss=loss, rivals=count)).gain > 0 for count in (1, 2)]
    assert not broken[0].any() and broken[1].all()


def test_rivals_stop_at_the_number_of_classes_and_refuse_a_target():
    net = Linear()
    x, y = net.samples(1)
    assert searched(net, x, y, Linf(1e-4), APGD(5, restarts=2, rivals=9)).backward == 2 * 2 * 5
    with pytest.raises(InputError, match="not both"):
        attacked(net, x, y, Linf(0.1), APGD(rivals=2), (y + 1) % 3)


def test_apgd_in_l1_narrows_its_ball_and_keeps_no_example_from_outside():
    net = Linear()
    x, y = net.samples()
    found = searched(net, x, y, L1(0.01), APGD(10), stop_early=False)
    radii = [float(L1().size(point - x).max()) for point in net.seen]
    assert radii == pytest.approx([0.03] * 3 + [0.02] * 3 + [0.01] * 5, rel=1e-3)
    assert L1().size(found.x - x).max() < 0.01001


def test_a_sparse_step_passes_over_entries_at_a_bound():
    gradient, point = torch.tensor([[5.0, -4, 3, -2, 1]] * 2), torch.tensor([[1.0, 0, 0, 1, 0.5]] * 2)
    step = sparse_direction(unblocked(gradient, point, (0, 1)), torch.tensor([1, 2]))
    assert step.tolist() == [[0, 0, 1, 0, 0], [0, 0, 0.5, -0.5, 0]]


def test_slide_and_apgd_beat_pgd_in_l1():
    net, (x, y) = demo.robust_model(), demo.digits()
    pgd, slide, apgd = (
        (feint.attack(net, (x[:200], y[:200]), L1(10), method(steps=10)).rows.status == "broken").sum()
        for method in (PGD, SLIDE, APGD)
    )
    assert 0 < pgd < min(slide, apgd)


def test_rfgsm_splits_the_budget_between_noise_and_the_gradient():
    net = Linear(classes=2)
    x, y = net.samples()
    searched(net, x, y, Linf(0.004), RFGSM(fraction=0.25), stop_early=False)
    uphill = ((net.weight[1 - y] - net.weight[y]).sign()).view_as(x)
    assert torch.allclose((net.seen[0] - x).abs(), torch.tensor(0.001), atol=1e-6)
    assert torch.allclose(net.seen[1] - net.seen[0], 0.003 * uphill, atol=1e-6)


def test_least_likely_goes_on_past_the_first_wrong_class():
    net, (x, y) = demo.plain_model(), demo.digits()
    x, y = x[:32], y[:32]
    right = net(x).argmax(1) == y
    examples = feint.attack(net, (x, y), Linf(0.4), LeastLikely()).adversarial
    assert torch.equal(net(examples).argmax(1)[right], net(x).argmin(1)[right])


def test_least_likely_counts_any_wrong_class_if_its_own_is_out_of_reach():
    def net(x):
        return torch.stack([0 * x[:, 0], x[:, 0] - 0.55, 10 * x[:, 0] - 20], 1)

    x, y = torch.full((4, 2), 0.5), torch.zeros(4, dtype=torch.long)
    assert (attacked(net, x, y, Linf(0.1), LeastLikely()).rows.adversarial_prediction == 1).all()


# The digits of 300 that pyautoattack's APGD-CE leaves unbroken in 50 steps, as the mean of two seeds.
@pytest.mark.parametrize(("threat", "theirs"), [(Linf(0.23), 174.5), (L2(2), 189.5), (L1(10), 158.5)], ids=str)
def test_apgd_is_within_a_few_samples_of_pyautoattacks(threat, theirs):
    x, y = (part[:300] for part in demo.digits())
    assert (feint.attack(demo.robust_model(), (x, y), threat, APGD(50)).rows.status == "unbroken").sum() <= theirs + 8
