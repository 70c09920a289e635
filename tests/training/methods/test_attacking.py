"""The methods that attack, on a linear model, where the worst case has a closed form."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import feint
from feint import training
from feint.core.errors import InputError

EPS = 0.05


def worst(net, x, y, threat):
    return x + threat.eps * threat.steepest(net.weight.detach()[1 - y] - net.weight.detach()[y])


def test_logit_pairing_equals_its_formula(linear):
    net, x, y = linear
    clean, attacked = net(x), net(worst(net, x, y, feint.Linf(EPS)))
    wanted = (cross_entropy(clean, y) + cross_entropy(attacked, y)) / 2 + 3 * mse_loss(clean, attacked)
    torch.testing.assert_close(training.LogitPairing(feint.Linf(EPS), weight=3)(net, x, y), wanted)


def test_logit_pairing_takes_the_examples_of_another_method(linear):
    method = training.LogitPairing() + training.MPGD(feint.Linf(EPS), fraction=0.25)
    batch = method.transform(method.batch(*linear))
    assert (batch.adversarial != batch.x).any(1).sum() == 4


def test_the_curriculum_grows_to_the_full_attack_and_revisits_clean_samples(linear):
    net, x, y = linear
    method, best = training.Curriculum(feint.Linf(EPS), steps=4), worst(net, x, y, feint.Linf(EPS))
    assert [method.lesson(share) for share in (0, 0.1, 0.2, 0.3, 0.5, 1)] == [1, 1, 2, 3, 4, 4]
    assert not torch.allclose(method.examples(method.batch(net, x, y, share=0))[:8], best[:8])
    late = [method.examples(method.batch(net, x, y)) for _ in range(20)]
    assert all(torch.allclose(examples[:8], best[:8]) for examples in late)
    assert 0 < sum(torch.equal(examples[8:], x[8:]) for examples in late) < 10


def test_awp_takes_the_gradient_at_the_perturbed_weights_and_leaves_them_alone(linear):
    net, x, y = linear
    before, moved = net.weight.clone(), copy.deepcopy(net)
    (gradient,) = torch.autograd.grad(cross_entropy(net(x), y), net.weight)
    moved.weight.data += 0.1 * net.weight.norm() * gradient / gradient.norm()
    (wanted := cross_entropy(moved(x), y)).backward()
    (loss := training.AWP(gamma=0.1)(net, x, y)).backward()
    torch.testing.assert_close((loss, net.weight.grad, net.bias.grad), (wanted, moved.weight.grad, moved.bias.grad))
    assert loss > cross_entropy(net(x), y)
    assert torch.equal(net.weight, before)


@pytest.mark.parametrize("name", ["awp", "weightaveraging"])
def test_alone_they_go_with_pgd(name):
    assert training.by_name(name).name == f"pgd+{name}"
    assert "pgd" not in training.by_name(f"trades+{name}").name


def test_weight_averaging_equals_a_worked_example():
    net, method = nn.Linear(1, 1), training.WeightAveraging(decay=0.15)
    for value in (10, 20, 30):
        net.weight.data.fill_(value)
        method.after_step(net)
    assert method.kept(net).weight.item() == pytest.approx(0.15 * (0.1 * 10 + 0.9 * 20) + 0.85 * 30)
    assert net.weight.item() == 30


def test_ensemble_adversarial_training_draws_on_every_source(linear):
    net, x, y = linear
    sources = [net, nn.Linear(12, 2), nn.Linear(12, 2)]
    method = training.EnsembleAdversarial(feint.Linf(EPS), fraction=1, models=[sources[1], feint.Model(sources[2])])
    candidates = [worst(source, x, y, feint.Linf(EPS)) for source in sources]
    drawn = [method.examples(method.batch(net, x, y)) for _ in range(20)]
    assert {[torch.allclose(examples, c) for c in candidates].index(True) for examples in drawn} == {0, 1, 2}
    assert sources[1].training and sources[1].weight.requires_grad


@pytest.mark.parametrize(("models", "message"), [(None, "needs trained models"), (nn.Linear(12, 5), "5 classes")])
def test_ensemble_adversarial_training_refuses_unfit_models(linear, models, message):
    with pytest.raises(InputError, match=message):
        training.EnsembleAdversarial(feint.Linf(EPS), models=models)(*linear)


@pytest.mark.parametrize("mode", ["max", "average"])
def test_several_threats_take_the_worst_or_the_mean_loss(linear, mode):
    net, x, y = linear
    threats = feint.Linf(EPS), feint.L2(0.25)
    losses = torch.stack([cross_entropy(net(worst(net, x, y, t)), y, reduction="none") for t in threats])
    loss = training.SeveralThreats(feint.Union(*threats), steps=60, step_size=EPS, mode=mode)(net, x, y)
    torch.testing.assert_close(loss, losses.amax(0).mean() if mode == "max" else losses.mean())


def test_one_threat_brings_the_other_norms():
    threats = training.SeveralThreats().threats(feint.Linf(0.3), 784)
    assert {t.norm: t.eps for t in threats} == pytest.approx({"Linf": 0.3, "L2": 2.1, "L1": 11.76})
    assert training.SeveralThreats(l2=1).threats(feint.Linf(0.3), 784) == [feint.Linf(0.3), feint.L2(1)]


def test_hidden_layers_move_by_their_deviation_along_the_gradient(linear):
    last, _, y = linear
    first, x = nn.Linear(5, 12), torch.rand(16, 5)
    hidden = first(x).relu()
    direction = (last.weight[1 - y] - last.weight[y]).sign()
    moved = hidden + 0.3 * hidden.std(1, correction=0, keepdim=True) * direction
    wanted = 0.25 * cross_entropy(last(hidden), y) + 0.75 * cross_entropy(last(moved), y)
    net = nn.Sequential(first, nn.ReLU(inplace=True), last)
    torch.testing.assert_close(training.HiddenLayers(size=0.3, weight=0.75)(net, x, y), wanted)
    assert not any(module._forward_hooks for module in net)
