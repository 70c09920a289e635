import copy
import json

import numpy as np
import pytest
import torch
import toy
from torch import nn

import feint
from feint.cli import main
from feint.defenses import JPEG, BitDepth, Defense, Detector, Median


class Brightness(Detector):
    def score(self, seen):
        return seen.x.flatten(1).mean(1)


def test_defenses_act_in_order_on_pixels_before_the_mean_and_std():
    x, net = toy.samples()[0], toy.net()
    model = feint.Model(net, bounds=(0, 255), mean=100.0, std=50.0)
    expected = net((Median(2)(BitDepth(3)(x)) * 255 - 100) / 50)
    assert torch.allclose(feint.defend(model, BitDepth(3), "median:2")(x * 255), expected, atol=1e-4)
    nested = feint.defend(feint.defend(model, Median(2)), BitDepth(3))
    assert torch.allclose(nested(x * 255), expected, atol=1e-4)
    for given, options in ((nested, {}), (feint.defend(net, "bitdepth:3", "median:2"), vars(model))):
        options = {name: options[name] for name in ("bounds", "mean", "std") if options}
        result = feint.evaluate(given, (x * 255, expected.argmax(1)), feint.Linf(0), **options)
        assert result.clean_accuracy == 1


def test_it_is_an_ordinary_module():
    x, model = toy.samples()[0], feint.defend(toy.net(), JPEG(50), Brightness(0.5))
    other = feint.defend(toy.net(3), JPEG(50), Brightness())
    with pytest.raises(feint.InputError, match="Brightness has not been fitted"):
        other(x)
    with pytest.raises(feint.InputError, match="has not been fitted"):
        feint.evaluate(other, toy.samples(), feint.Linf(0.1))
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    wide = copy.deepcopy(model).double()
    assert wide(x.double()).dtype == torch.float64 and torch.equal(model(x), other(x))
    assert torch.allclose(wide(x.double()).float(), model(x), atol=1e-5)


def test_a_model_that_takes_channels_last_is_filtered_as_images():
    net = toy.net(channels=3)
    x = toy.samples(40, net, channels=3)[0]
    given, model = x.movedim(1, -1), feint.defend(net, Median(3))
    y = net(Median(3)(x).movedim(1, -1)).argmax(1)
    assert torch.equal(model(given).argmax(1), y)
    layer = nn.Linear(3, 3)
    layer.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    strict = feint.defend(nn.Sequential(layer, net), Median(3))
    result = feint.evaluate(strict, (given, y), feint.Linf(0.01), effort="quick")
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == (strict(result.adversarial).argmax(1) == y).double().mean() < 1


def test_the_last_column_wins_exactly_where_a_detector_objects():
    net, x = nn.Sequential(toy.net(), nn.Linear(2, 2)), toy.samples()[0]
    net[1].load_state_dict({"weight": torch.eye(2), "bias": torch.full((2,), 1e6)})
    score = x.flatten(1).mean(1)
    answers = feint.defend(net, Brightness(0.9), Brightness(score[0]))(x).argmax(1)
    assert torch.equal(answers, net(x).argmax(1).masked_fill(score > score[0], 2))


@pytest.mark.parametrize(
    "head",
    [
        lambda z: (1000 * z).softmax(1),
        lambda z: (1000 * z.diff()).sigmoid(),
        lambda z: z[:, 1] - z[:, 0],
        lambda z: z.softmax(1)[:, 1:],
    ],
)
def test_a_detector_guards_any_kind_of_scores(head):
    net, (x, y) = toy.net(), toy.samples()
    plain, other = (feint.defend(model, Brightness(0.52)) for model in (net, lambda x: head(net(x))))
    assert torch.equal(plain(x).argmax(1), other(x).argmax(1))
    first, second = (feint.evaluate(model, (x, y), feint.Linf(toy.EPS), effort="quick") for model in (plain, other))
    assert first.robust_accuracy == second.robust_accuracy < first.clean_accuracy


def test_a_detector_watches_the_pass_that_answers():
    class Watcher(Detector):
        layers = ("1",)

        def score(self, seen):
            assert torch.equal(seen.activations[0], seen.scores)
            return seen.activations[0][:, 0]

    class Asker(Detector):
        def score(self, seen):
            return seen.model(1 - seen.x)[:, 0]

    x, net = toy.samples()[0], toy.net()
    rejected = feint.defend(net, Watcher(0.5), Asker(0.5))(x).argmax(1) == 2
    assert torch.equal(rejected, (net(x)[:, 0] > 0.5) | (net(1 - x)[:, 0] > 0.5))


def test_what_is_no_defense_is_refused():
    class Outside(Defense):
        def forward(self, x):
            return None

    with pytest.raises(feint.InputError, match="subclass"):
        feint.defend(toy.net(), JPEG)
    with pytest.raises(feint.InputError, match="a tensor or an array"):
        feint.evaluate(feint.defend(toy.net(), Outside()), toy.samples(), feint.Linf(0.1))
    with pytest.raises(feint.InputError, match="works on images"):
        feint.evaluate(toy.net(), (torch.rand(9, 36), torch.zeros(9)), feint.Linf(0.1), defenses=["jpeg"])
    with pytest.raises(feint.InputError, match="only together with a model"):
        nn.Sequential(Brightness(0.5), toy.net())(toy.samples()[0])
    with pytest.raises(feint.InputError, match="only labels"):
        feint.defend(lambda x: toy.net()(x).argmax(1), Brightness(0.5))(toy.samples()[0])


def test_a_constructor_may_be_annotated_with_names_that_only_type_checkers_see():
    class Dim(Defense):
        def __init__(self, share: Unimported = 0.5):  # noqa: F821
            super().__init__()
            self.share = share

    assert Dim().settings == {"share": 0.5}


def test_a_stored_run_knows_its_defenses(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    job = ["evaluate", "model.py:net", "data.npz", "--eps", "4/255", "--effort", "quick", "--out", "run", "--json"]
    assert main([*job, "--defense", "bitdepth:5", "--defense", "median:size=2"]) == 0
    figures, (x, y) = json.loads(capfd.readouterr().out), toy.samples()
    model, examples = feint.defend(toy.net(), BitDepth(5), Median(2)), torch.tensor(np.load("run/adversarial.npy"))
    assert figures["clean_accuracy"] == (model(x).argmax(1) == y).double().mean()
    assert figures["robust_accuracy"] == (model(examples).argmax(1) == y).double().mean()
    assert "--defense bitdepth:5 --defense median:size=2" in feint.load("run").command
    assert main(["check", "run", "--model", "model.py:net"]) == 0
    assert main([*job, "--defense", "bitdepth:5"]) == 2 and "defenses" in capfd.readouterr().err
    assert main([*job, "--defense", "blur"]) == 2 and "Choose from" in capfd.readouterr().err


def test_a_run_leaves_a_defended_module_fit_to_resume_with(tmp_path):
    model, data = feint.defend(toy.net(), BitDepth(6)), toy.samples(8)
    first, again = (feint.evaluate(model, data, feint.Linf(0.002), effort="quick", out=tmp_path) for _ in range(2))
    assert again.robust_accuracy == first.robust_accuracy > 0
    assert vars(model.defenses[0]).keys() == vars(BitDepth(6)).keys()


@pytest.mark.parametrize("gradients", [False, True])
def test_a_defense_that_works_in_place_changes_nothing_that_others_read(gradients):
    class Dim(Defense):
        def forward(self, x):
            return x.mul_(0.5)

        def surrogate(self, x):
            return x / 2

    x = toy.samples()[0]
    given, brightness = x.clone().requires_grad_(gradients), x.flatten(1).mean(1)
    answers = feint.defend(toy.net(), Brightness(float(brightness.quantile(0.5))), Dim())(given)
    assert torch.equal(answers.argmax(1) == answers.shape[1] - 1, brightness > brightness.quantile(0.5))
    assert torch.equal(given, x)


def test_a_stored_run_of_a_defended_module_can_be_checked(tmp_path):
    def model(threshold):
        return feint.defend(feint.Model(toy.net(), mean=0.1, std=1.1), JPEG(90), Brightness(threshold))

    feint.attack(model(0.52), toy.samples(), feint.Linf(toy.EPS), feint.attacks.PGD(5), out=tmp_path)
    assert feint.check(tmp_path, model(0.52), toy.samples()).passed
    assert not feint.check(tmp_path, model(0.5), toy.samples()).passed
