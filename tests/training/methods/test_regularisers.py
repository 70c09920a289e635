"""Penalties and transforms against worked examples."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import feint
from feint import training
from feint.core.errors import InputError
from feint.training.methods.batches import noisy


def test_the_input_gradient_penalty_on_a_linear_model(linear):
    net, x, y = linear
    gradient = (net(x).softmax(1) - one_hot(y)) @ net.weight
    wanted = cross_entropy(net(x), y) + 2 * gradient.square().sum(1).mean()
    loss = training.InputGradient(weight=2)(net, x, y)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, net.weight)) for value in (loss, wanted)))


@pytest.mark.parametrize("order", [1, 2])
def test_the_jacobian_penalty_of_a_linear_model_is_its_frobenius_norm(order):
    net, method = nn.Linear(12, 5), training.Jacobian(order=order)
    batch = method.batch(net, torch.rand(4000, 12), torch.zeros(4000).long())
    assert method.penalty(batch).item() == pytest.approx(net.weight.square().sum().item(), rel=0.02)


def test_the_second_order_measures_curvature():
    class Bowl(nn.Linear):
        def forward(self, x):
            return super().forward((x - 0.5).square())

    net, method = Bowl(12, 5), training.Jacobian(order=2, sigma=0.05)
    batch = method.batch(net, torch.full((4000, 12), 0.5), torch.zeros(4000).long())
    assert method.penalty(batch).item() == pytest.approx(4 * 0.05**2 * net.weight.square().sum().item(), rel=0.05)


@pytest.mark.parametrize(("threat", "dual"), [(feint.Linf(0.1), 1), (feint.L2(0.5), 2), (feint.L1(2), torch.inf)])
def test_the_margin_penalty_is_the_hinge_loss_at_the_worst_case(linear, threat, dual):
    net, x, y = linear
    lead = (net(x)[:, 1] - net(x)[:, 0]) * (2 * y - 1) - threat.eps * (net.weight[1] - net.weight[0]).norm(dual)
    wanted = cross_entropy(net(x), y) + 0.5 * (1 - lead).relu().mean()
    loss = training.Margin(threat, weight=0.5)(net, x, y)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, net.weight)) for value in (loss, wanted)))


def test_a_penalty_reaches_through_attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    net = nn.Sequential(block, nn.Flatten(), nn.Linear(12, 2))
    training.Jacobian()(net, torch.rand(4, 3, 4), torch.arange(4) % 2).backward()
    assert block.self_attn.in_proj_weight.grad.any()


def test_the_penalised_quantities_fall(cnn, digits, fit):
    plain = fit(training.Plain(), cnn(), digits[0])
    for method in (training.InputGradient(order=2), training.Jacobian(), training.Margin(feint.Linf(0.1))):
        net = fit(method, cnn(), digits[0])
        assert method.penalty(method.batch(net, *digits[1])) < 0.7 * method.penalty(method.batch(plain, *digits[1]))
        assert (net(digits[1][0]).argmax(1) == digits[1][1]).float().mean() > 0.6


def test_stability_adds_the_divergence_to_a_noisy_copy(linear):
    net, x, y = linear
    method = training.Stability(sigma=0.1, weight=30)
    batch = method.batch(net, x, y)
    clean, shaken = net(x).softmax(1), net(noisy(batch, 0.1, "stability")).softmax(1)
    wanted = 30 * (clean * (clean / shaken).log()).sum(1).mean()
    assert wanted > 0.001
    torch.testing.assert_close(method.loss(batch, lambda batch: 0), wanted)


def test_gaussian_noise_has_a_uniform_deviation_and_keeps_the_bounds():
    model, y = feint.Model(nn.Linear(2000, 2), bounds=(-1, 1)), torch.zeros(400).long()
    method = training.GaussianNoise(sigma=0.1)
    deviations = method.transform(method.batch(model, torch.zeros(400, 2000), y)).x.std(1)
    torch.testing.assert_close(deviations.sort().values, torch.linspace(0, 0.2, 400), atol=0.02, rtol=0)
    assert method.transform(method.batch(model, torch.ones(400, 2000), y)).x.max() == 1


@pytest.mark.parametrize("method", [training.GaussianNoise(), training.Stability(), training.Jacobian(order=2)])
def test_noise_does_not_clip_normalised_inputs_in_silence(linear, method):
    net, x, y = linear
    with pytest.raises(InputError, match="outside the bounds"):
        method(net, 10 * x - 5, y)


def test_weight_decay_equals_a_worked_example(linear):
    net, x, y = linear
    net.weight.data.fill_(0.5)
    torch.testing.assert_close(training.WeightDecay(0.1)(net, x, y), cross_entropy(net(x), y) + 0.1 / 2 * 24 * 0.25)


def test_mixup_blends_samples_and_labels_alike():
    method = training.Mixup()
    batches = [method.transform(method.batch(net, torch.eye(6), torch.arange(6))) for net in [nn.Linear(6, 6)] * 200]
    for batch in batches:
        assert torch.equal(batch.x, batch.y)
        torch.testing.assert_close(batch.y.sum(1), torch.ones(6))
    shares = torch.stack([batch.y.diagonal().min() for batch in batches])
    assert shares.min() >= 0.5
    assert shares.mean().item() == pytest.approx(0.75, abs=0.03)


def test_a_crop_equals_a_worked_example():
    x = (torch.arange(4.0) + 10 * torch.arange(2.0)[:, None]).expand(3, 1, 2, 4)
    boxes = torch.tensor([[1, 0, 3, 2], [-5, -5, 9, 9], [torch.nan] * 4])
    cropped = training.crop_to_boxes(x, boxes)
    torch.testing.assert_close(cropped[0, 0], torch.tensor([[0.75, 1.25, 1.75, 2.25], [10.75, 11.25, 11.75, 12.25]]))
    torch.testing.assert_close(cropped[1:], x[1:])


def test_box_crops_take_a_fraction_of_the_images(cnn):
    method, x = training.BoxCrops(fraction=0.25), torch.rand(400, 1, 14, 14)
    boxes = torch.tensor([[2, 2, 9, 9]]).expand(400, 4)
    changed = method.transform(method.batch(cnn(), x, torch.zeros(400).long(), boxes=boxes)).x != x
    assert 70 < changed.flatten(1).any(1).sum() < 130


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (None, "--boxes"),
        (torch.zeros(2, 3), r"shaped \(N, 4\)"),
        (torch.tensor([[0.1, 0.1, 0.9, 0.9]] * 2), "in pixels"),
        (torch.tensor([[8, 8, 4, 4]] * 2), "in pixels"),
    ],
)
def test_bad_boxes_are_refused(cnn, boxes, message):
    with pytest.raises(InputError, match=message):
        training.BoxCrops()(cnn(), torch.rand(2, 1, 14, 14), torch.arange(2), boxes=boxes)
