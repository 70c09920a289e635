"""Methods that hide their gradients must not hide from `evaluate`."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import feint
from feint import training
from feint.training.methods.layers import Codebook


def under_textbook_pgd(net, x, y, eps):
    point = x
    for _ in range(20):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(net(point), y), point)
        point = (point + eps / 8 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return (net(point).argmax(1) == y).float().mean().item()


def test_the_student_learns_the_teachers_tempered_answers(linear):
    net, x, y = linear
    teacher = nn.Linear(12, 2)
    wanted = -((teacher(x) / 0.5).softmax(1) * (net(x) / 0.5).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(training.Distillation(0.5, teacher)(net, x, y), wanted)
    torch.testing.assert_close(training.Distillation(0.5)(net, x, y), cross_entropy(net(x) / 0.5, y))


def test_distillation_looks_robust_to_pgd_and_falls_to_evaluate(cnn, digits, fit):
    teacher = fit(training.Distillation(), cnn(), digits[0], epochs=10, rate=3e-2)
    student = fit(training.Distillation(teacher=teacher), cnn(), digits[0], epochs=10, rate=3e-2)
    assert under_textbook_pgd(student, *digits[1], 0.3) > 0.7
    assert feint.evaluate(student, digits[1], feint.Linf(0.3)).robust_accuracy == 0


@pytest.mark.parametrize("name", ["binarised", "vectorquantised"])
def test_discrete_layers_are_attacked_straight_through_after_loading(cnn, digits, tmp_path, name):
    (x, y), threat = digits[1], feint.Linf(0.35)
    trained = feint.train(cnn(), digits[0], threat, name, epochs=3, rate=0.02, validation=8, out=tmp_path / "run")
    result = feint.evaluate(tmp_path / "run", (x, y), threat)
    assert result.clean_accuracy == pytest.approx((trained.net(x).argmax(1) == y).float().mean().item())
    assert result.clean_accuracy > 0.6
    assert result.robust_accuracy == 0
    assert result.cost.backward > 0 and result.cost.forward < 100 * len(x)


def test_binarise_gives_signs_and_passes_a_gradient():
    z = torch.tensor([[-2.0, 0.0, 0.5]], requires_grad=True)
    (output := training.Binarise(3).eval()(z)).sum().backward()
    assert output.tolist() == [[-1, -1, 1]]
    torch.testing.assert_close(z.grad, 1 - z.detach().tanh().square())


@pytest.mark.parametrize("shape", [(6,), (6, 5), (6, 3, 4)])
def test_quantise_takes_the_nearest_code_and_passes_the_gradient_unchanged(shape):
    layer, z = training.Quantise(6, codes=7, width=3).eval(), torch.randn(4, *shape, requires_grad=True)
    vectors, output = layer.codebook.vectors.detach(), layer(z)
    nearest = vectors[torch.cdist(z.movedim(1, -1).reshape(-1, 3), vectors).argmin(1)]
    assert torch.equal(output.movedim(1, -1).reshape(-1, 3), nearest)
    assert output.is_contiguous()
    torch.testing.assert_close(torch.autograd.grad(output, z, z)[0], z.detach(), atol=1e-4, rtol=1e-4)


def test_the_codes_move_towards_the_activations(cnn, digits, fit):
    def error(net):
        errors = []
        (codebook,) = (module for module in net.modules() if isinstance(module, Codebook))
        with codebook.register_forward_hook(lambda module, z, codes: errors.append((z[0] - codes).square().mean())):
            net.train()(digits[1][0])
        return errors[0]

    method = training.VectorQuantised()
    net = method.build(cnn(), digits[1][0])
    assert 0.7 * error(net) > error(fit(method, net, digits[0]))
