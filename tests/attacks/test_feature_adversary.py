import numpy as np
import pytest
import torch
from attacks.bench import attacked, solve, solver_for
from torch import nn

import feint
from feint import demo
from feint.attacks import FeatureAdversary
from feint.core.errors import InputError


@pytest.fixture
def digits():
    x, y = demo.digits()
    right = (demo.plain_model()(x[:400]).argmax(1) == y[:400]).nonzero()[::16, 0]
    return x[right], y[right]


def saved(folder, guides):
    np.save(folder / "guides.npy", guides.numpy())
    return folder / "guides.npy"


def gap(layers, x, other):
    return (layers(x) - layers(other)).flatten(1).norm(dim=1)


@pytest.mark.parametrize("layer", [5, "6"])
def test_the_layer_ends_nearer_the_given_guide_than_the_source(digits, tmp_path, layer):
    net, (x, y) = demo.plain_model(), digits
    guides = x[[int((y != label).nonzero()[0]) for label in y]]
    attack = FeatureAdversary(layer, saved(tmp_path, guides))
    examples, layers = feint.attack(net, (x, y), feint.Linf(0.4), attack).adversarial, net[: int(layer) + 1]
    assert (gap(layers, examples, guides) < gap(layers, examples, x)).all()
    assert not any(module._forward_hooks for module in net.modules())


def test_a_target_picks_the_guide(digits):
    net, (x, y) = demo.plain_model(), digits
    target = int(y[0])
    examples = feint.attack(net, (x, y), feint.Linf(0.4), FeatureAdversary("6"), target=target).adversarial
    guides, others = x[y == target], y != target
    guides = guides[torch.cdist(x.flatten(1), guides.flatten(1)).argmin(1)]
    assert (net(examples).argmax(1) == target).all()
    assert (gap(net[:7], examples, guides) < gap(net[:7], examples, x))[others].all()


def normalised():
    """Batch norm turns the second channel off, and a ReLU then works in place."""
    net = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True), nn.Flatten(), nn.Linear(2, 3)).eval()
    for layer, weight in zip((0, 1, 4), (torch.eye(2), torch.tensor([1.0, 0]), torch.eye(3, 2)), strict=True):
        net[layer].weight.data, net[layer].bias.data = weight.view_as(net[layer].weight), 0 * net[layer].bias.data
    net[4].bias.data[1] = 0.5
    return net


def test_a_layer_before_batch_norm_is_read_as_the_user_has_it(tmp_path):
    x, guide = torch.full((4, 2, 1, 1), 0.8), torch.tensor([0.2, 0.3]).view(1, 2, 1, 1)
    attack = FeatureAdversary("0", saved(tmp_path, guide))
    examples = attacked(normalised(), x, torch.zeros(4).long(), feint.Linf(0.7), attack).adversarial
    assert torch.allclose(examples, guide.expand_as(x), atol=0.01)


def test_guides_follow_the_index_and_the_counts_are_true(tmp_path):
    net, x, passes = normalised(), torch.full((3, 2, 1, 1), 0.8), []
    guides = torch.linspace(0, 0.4, 6).view(6, 1, 1, 1).repeat(1, 2, 1, 1)
    solver = solver_for(net, x, feint.Linf(0.9), FeatureAdversary("0", saved(tmp_path, guides)), batch=2)
    net.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    shard = solve(solver, x, torch.zeros(3).long(), index=np.array([5, 0, 3]))
    assert torch.allclose(shard.adversarial, guides[[5, 0, 3]], atol=0.01)
    assert shard.cost.forward == sum(passes) and shard.rows.backward.tolist() == [102] * 3


def test_it_says_what_is_wrong_with_a_layer_or_guides(tmp_path):
    net, data = normalised(), (torch.full((4, 2, 1, 1), 0.8), torch.zeros(4).long())
    net[4].spare = nn.ReLU()
    for model, settings, message in [
        (net, {"layer": "fc"}, "no layer 'fc'.* 0, 1, 2, 3, 4"),
        (net, {"layer": "4.spare"}, "must run"),
        (lambda x: net(x), {"layer": "0"}, "torch.nn.Module"),
        (net, {"guides": tmp_path / "none.npy"}, "cannot be read"),
        (net, {"guides": saved(tmp_path, data[0][:2])}, "one for each sample"),
        (net, {"guides": data[0]}, "path of a .npy"),
    ]:
        with pytest.raises(InputError, match=message):
            feint.attack(model, data, feint.Linf(0.5), FeatureAdversary(**settings))


def test_a_class_that_is_ruled_out_does_not_stall_it(digits):
    net = demo.plain_model()

    def model(x):
        return nn.functional.pad(net(x), (0, 1), value=-torch.inf)

    assert feint.attack(model, digits, feint.Linf(0.4), FeatureAdversary(steps=20)).robust_accuracy < 0.1
