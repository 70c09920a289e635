import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, nll_loss, normalize

import feint
from feint import training
from feint.core.errors import InputError


def built(method, classes=5):
    x, y = torch.rand(16, 12), torch.arange(16) % classes
    return method.build(nn.Linear(12, classes), x), x, y


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.Sigmoid()], ids=str)
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_committee_answers_with_its_members_mean_probabilities(head, outputs):
    if isinstance(head, nn.Softmax if outputs == 1 else nn.Sigmoid):
        head = nn.LogSoftmax(1) if outputs > 1 else nn.Identity()
    x = torch.rand(8, 12)
    net = training.Ensemble().build(nn.Sequential(nn.Linear(12, outputs), head), x)
    logits = torch.stack([member[0](x) for member in net.members])
    logits = torch.cat([torch.zeros_like(logits), logits], 2) if outputs == 1 else logits
    torch.testing.assert_close(net(x).exp(), logits.softmax(2).mean(0))


def test_members_start_apart_and_a_pretrained_model_keeps_its_features(cnn):
    net, x = cnn(), torch.rand(2, 1, 14, 14)
    for pretrained in (False, True):
        first, second, third = training.Ensemble(pretrained=pretrained).build(net, x).members
        assert first is net
        assert torch.equal(first[0].weight, second[0].weight) == pretrained
        assert len({member[-1].weight[0, 0].item() for member in (first, second, third)}) == 3


def test_members_learn_alone_or_jointly():
    net, x, y = built(training.Ensemble())
    alone = sum(cross_entropy(member(x), y) for member in net.members) / 3
    together = nll_loss((sum(member(x).softmax(1) for member in net.members) / 3).log(), y)
    torch.testing.assert_close(training.Ensemble()(net, x, y), alone)
    torch.testing.assert_close(training.Ensemble(joint=True)(net, x, y), together)


def seen_by_members(method, batch):
    seen = []
    method.loss(batch, lambda part: seen.append(part) or torch.zeros(()))
    return seen


def test_each_member_keeps_its_own_bag_from_epoch_to_epoch():
    method = training.Ensemble(bagging=True)
    net, x, y = built(method)[0], torch.rand(2000, 12), torch.zeros(2000).long()
    orders = np.arange(2000), np.random.default_rng(0).permutation(2000)
    first, second = ([set(p.index) for p in seen_by_members(method, method.batch(net, x, y, index=i))] for i in orders)
    for one, again in zip(first, second, strict=True):
        assert len(one) / 2000 == pytest.approx(1 - 1 / np.e, abs=0.04)
        assert len(one & again) > 0.97 * len(one)
    assert len(first[0] & first[1]) < 0.7 * len(first[0])
    with pytest.raises(InputError, match="index="):
        method(net, x, y)


def test_each_member_gets_its_own_noise():
    method = training.Ensemble(noise=0.05)
    batch = method.batch(built(method)[0], torch.full((500, 12), 0.5), torch.zeros(500).long())
    noise = torch.stack([part.x.flatten() - 0.5 for part in seen_by_members(method, batch)])
    torch.testing.assert_close(noise.cov() / 0.05**2, torch.eye(3), atol=0.1, rtol=0)


def test_adp_equals_the_papers_formula():
    net, x, y = built(training.ADP(count=2))
    for member in net.members:
        member.weight.data *= 5
    answers = [member(x).softmax(1) for member in net.members]
    mean = sum(answers) / 2
    wrong = [normalize(answer.scatter(1, y[:, None], 0)) for answer in answers]
    diversity = (1.0001**2 - (wrong[0] * wrong[1]).sum(1).square()).log()
    wanted = sum(nll_loss(a.log(), y) for a in answers) + (2 * (mean * mean.log()).sum(1) - 0.5 * diversity).mean()
    torch.testing.assert_close(training.ADP(count=2)(net, x, y), wanted / 2, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="more classes than members"):
        training.ADP()(*built(training.ADP(), classes=3))


def test_gradient_diversity_equals_the_papers_formula():
    net, x, y = built(training.GradientDiversity())
    losses = [cross_entropy(member(x.requires_grad_()), y) for member in net.members]
    a, b, c = (torch.autograd.grad(loss, x)[0] for loss in losses)
    alignment = sum(cosine_similarity(*pair).exp() for pair in ((a, b), (a, c), (b, c))).log().mean()
    torch.testing.assert_close(training.GradientDiversity()(net, x.detach(), y), sum(losses) / 3 + 0.5 * alignment)


def test_an_ensemble_is_attacked_as_a_whole():
    method = training.PGD(feint.Linf(0.1), steps=20) + training.Ensemble()
    net, x, y = built(method)
    whole = method.transform(method.batch(net, x, y)).adversarial
    for member in net.members:
        part = training.PGD(feint.Linf(0.1), steps=20)
        assert nll_loss(net(whole), y) > nll_loss(net(part.examples(part.batch(member, x, y))), y)


def test_it_says_when_the_ensemble_was_not_built(linear):
    with pytest.raises(InputError, match=r"method\.build"):
        training.Ensemble()(*linear)
