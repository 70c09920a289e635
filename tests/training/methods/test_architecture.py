"""Inserted layers, and filters that come and go."""

import copy

import pytest
import torch
from torch import nn

from feint import training
from feint.core.errors import InputError


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 6, 3, 4)
        self.relu, self.head = nn.ReLU(), nn.Linear(54, 10)

    def forward(self, x):
        x = self.relu(self.second(self.relu(self.stem(x))))
        return self.head(x.view(len(x), 9 * self.second.out_channels))


@pytest.mark.parametrize("gated", [False, True])
def test_filter_encoding_goes_in_at_a_named_layer(digits, gated):
    x, y = digits[1]
    method = training.FilterEncoding("stem", gated=gated)
    net = method.build(Custom(), x)
    assert torch.linalg.matrix_rank(net.stem(x).movedim(1, -1).flatten(0, 2), rtol=1e-4) == 4
    method(net, x, y).backward()
    shapes = {name: tuple(p.shape) for name, p in net.stem[1].named_parameters() if p.grad.any()}
    assert shapes == {"encoder": (4, 16, 1, 1), "decoder": (16, 4, 1, 1)} | ({"gate": (16, 12, 12)} if gated else {})


def test_the_default_layer_ends_the_first_block(cnn, digits):
    x = digits[1][0]
    assert isinstance(training.Binarised().build(cnn(nn.BatchNorm2d), x)[2][1], training.Binarise)
    assert isinstance(training.Binarised().build(Custom(), x).stem[1], training.Binarise)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (training.Binarised("stme"), "runs no layer 'stme'. Its hidden layers are: stem, second"),
        (training.Binarised("relu"), "one hidden tensor a pass"),
        (training.HiddenLayers("stem,head"), "'head' does not give one hidden tensor"),
        (training.FilterEncoding("second"), "fails with a layer after 'second'"),
        (training.VectorQuantised(width=5), "does not divide"),
        (training.Pruning(["stem", "nothing"]), "runs no layer 'nothing'"),
    ],
)
def test_an_unfit_layer_is_refused_and_the_model_stays_as_it_was(digits, method, message):
    net = Custom()
    before = repr(net)
    with pytest.raises(InputError, match=message):
        method(method.build(net, digits[1][0]), *digits[1])
    assert repr(net) == before


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (training.Growing(), "hidden convolutions"),
        (training.FilterEncoding(), "several filters"),
    ],
)
def test_methods_for_filters_refuse_a_model_without_any(linear, method, message):
    last, x, y = linear
    with pytest.raises(InputError, match=message):
        method(method.build(nn.Sequential(nn.Linear(12, 12), last), x), x, y)


def test_it_says_when_the_layer_was_not_inserted(cnn, digits):
    with pytest.raises(InputError, match=r"method\.build"):
        training.Binarised()(cnn(), *digits[1])


def live(layer):
    return layer.weight.flatten(1).any(1)


def test_filters_grow_in_rounds_from_their_first_weights(cnn, digits):
    net, method, counts = cnn(nn.BatchNorm2d), training.Growing(until=0.6, rounds=3), []
    first = copy.deepcopy(net)
    for share in (0.0, 0.1, 0.2, 0.4, 0.6, 1.0):
        method(net, *digits[1], share=share)
        counts.append((int(live(net[0]).sum()), int(net[1].weight.count_nonzero()), method.settled(share)))
    assert counts == [(2, 2, False), (2, 2, False), (4, 4, False), (6, 6, False), (8, 8, True), (8, 8, True)]
    assert all(map(torch.equal, net.parameters(), first.parameters(), strict=True))


def test_fisher_information_equals_brute_force(cnn, digits):
    net, method, x = cnn(), training.Pruning("3"), digits[1][0][:1]
    wanted, answers = torch.zeros(16), net(x).log_softmax(1)[0]
    for answer in answers:
        weight, bias = torch.autograd.grad(answer, (net[3].weight, net[3].bias), retain_graph=True)
        wanted += answer.exp() * ((weight * net[3].weight).sum((1, 2, 3)) + bias * net[3].bias).square()
    (found,) = method.information(method.batch(net, x.expand(3000, -1, -1, -1), torch.zeros(3000).long()))
    torch.testing.assert_close(found, wanted.detach(), rtol=0.1, atol=1e-12)


def test_pruning_takes_the_filters_that_nothing_reads(cnn, digits):
    net = cnn()
    net[0].bias.data.fill_(0.5)
    net[3].weight.data[:, ::2] = 0
    before = net(digits[1][0])
    training.Pruning("0")(net, *digits[1])
    assert live(net[0]).tolist() == [False, True] * 4
    torch.testing.assert_close(net(digits[1][0]), before)


def test_pruned_filters_stay_out_of_averaged_weights_that_fit_the_users_module(cnn, digits, fit):
    net = cnn(nn.BatchNorm2d)
    method = training.WeightAveraging() + training.Pruning()
    net.load_state_dict(fit(method, cnn(nn.BatchNorm2d), digits[0]).state_dict())
    assert (live(net[0]).sum(), live(net[3]).sum()) == (4, 8)
    assert not net[:2](digits[1][0])[:, ~live(net[0])].any()
    assert (net.eval()(digits[1][0]).argmax(1) == digits[1][1]).float().mean() > 0.7
