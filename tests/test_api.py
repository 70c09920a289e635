import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import toy

import feint
from feint.attacks import FGSM, PGD
from feint.evaluation.job import shards
from feint.io.card import Card, Published


def test_evaluate_finds_the_true_curve_and_the_examples_score_as_reported():
    x, y = toy.samples()
    budgets = [8 / 255, 0, 2 / 255]
    result = feint.evaluate(toy.net(), (x, y), [feint.Linf(eps) for eps in budgets], effort="quick")
    assert [(p.eps, p.accuracy) for p in result.curve] == [
        (eps, toy.robust(x, y, eps).mean()) for eps in sorted(budgets)
    ]
    assert result.clean_accuracy == result.curve[0].accuracy == 0.9
    assert (toy.net()(result.adversarial).argmax(1) == y).double().mean() == result.robust_accuracy
    assert (result.adversarial - x).abs().max() <= 8 / 255
    assert result.command == (
        "feint.evaluate(model, data, [feint.Linf(0), feint.Linf(2/255), feint.Linf(8/255)], effort='quick', seed=0)"
    )


def test_shards_join_in_order_with_their_cost_and_progress():
    x, y = toy.samples(2100)
    shares = []
    result = feint.attack(
        toy.net(), (x, y), feint.Linf(toy.EPS), FGSM(), progress=lambda stage, share: shares.append(share)
    )
    robust = toy.robust(x, y, toy.EPS)
    assert np.array_equal(result.status == "unbroken", robust)
    assert np.array_equal(toy.net()(result.adversarial).argmax(1) == y, robust)
    assert torch.equal(result.adversarial[result.status != "broken"], x[result.status != "broken"])
    assert result.cost.backward >= 1890 == result.rows.backward.sum()
    assert result.success_rate == pytest.approx(1 - robust.mean())
    assert result.broken_by == {"FGSM": 1890 - robust.sum()}
    assert shares == sorted(shares) and shares[0] == 0 and shares[-1] == 1


@pytest.mark.parametrize(
    ("samples", "entries", "sizes"),
    [
        (1, 784, [1]),
        (1024, 784, [1024]),
        (1025, 784, [512, 513]),
        (1000, 3072, [500, 500]),
        (63, 150528, [63]),
        (100, 150528, [33, 33, 34]),
    ],
)
def test_shard_sizes(samples, entries, sizes):
    assert [span.stop - span.start for span in shards(samples, entries)] == sizes


@pytest.mark.parametrize("stored", [False, True])
def test_examples_come_back_in_the_users_layout(stored, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 6), torch.nn.Flatten())
    x = torch.rand(20, 6, 6, 3)
    result = feint.attack(model, x.numpy(), feint.Linf(0.3), FGSM(), out=tmp_path if stored else None)
    assert result.adversarial.shape == x.shape
    assert (result.adversarial - x).abs().max() == pytest.approx(0.3, abs=1e-6)
    answers = model(result.adversarial.movedim(-1, 1)).argmax(1)
    assert answers.tolist() == result.rows.adversarial_prediction.tolist()
    assert "own predictions" in str(result) and "keeps its own answer" in result.summary.verdict


def test_examples_need_not_be_kept():
    result = feint.attack(toy.net(), toy.samples(), feint.Linf(toy.EPS), FGSM(), keep_examples=False)
    assert result.gallery
    with pytest.raises(feint.InputError, match="kept no examples"):
        _ = result.adversarial


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        (feint.Linf(8), "use 8/255"),
        (feint.Linf(2), "use 2/255"),
        (feint.L2(128), "use 128/255"),
        ([feint.Linf(0.1), feint.Linf(16)], "use 16/255"),
        ([feint.Linf(0.1), feint.L2(1)], "share a norm"),
        ([], "looks like"),
        (0.1, "looks like"),
    ],
)
def test_refused_budgets(threat, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(toy.net(), toy.samples(), threat)


def test_large_budgets_that_are_meant():
    x, y = toy.samples()
    assert feint.attack(toy.net(), (x, y), feint.Linf(1.0), FGSM()).robust_accuracy == 0
    assert feint.attack(toy.net(), (x, y), feint.L2(5), FGSM()).robust_accuracy == 0
    assert feint.attack(torch.nn.Identity(), torch.rand(9, 2), feint.L2(2), FGSM()).robust_accuracy == 0
    wide = feint.Model(toy.net(), bounds=(0, 255), std=255)
    result = feint.attack(wide, (x * 255, y), feint.Linf(8), FGSM())
    assert result.robust_accuracy == toy.robust(x, y, 8 / 255).mean()


def test_a_target_for_each_sample_follows_the_limit():
    model = toy.net(classes=4)
    x, y = toy.samples(model=model)
    targets = (y + 1) % 4
    result = feint.attack(model, (x, y), feint.Linf(0.3), PGD(steps=20), target=targets, limit=30)
    assert result.success_rate == 1
    assert torch.equal(model(result.adversarial).argmax(1), targets[result.rows.index])


def test_samples_of_the_target_class_are_not_counted_as_broken(tmp_path):
    toy.write_folders(tmp_path, ("cat", "dog"), [])
    result = feint.attack(toy.net(), tmp_path, feint.Linf(0.3), FGSM(), target="dog")
    dogs = result.rows.label == 1
    assert toy.net()(result.adversarial).argmax(1).tolist() == [1] * 24
    assert result.success_rate == pytest.approx(1 - dogs.mean())
    assert result.robust_accuracy == dogs.mean()
    assert set(result.status[dogs]) == {"unbroken"}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (2, "0 to 1"),
        (-1, "0 to 1"),
        ("dog", "No class is named"),
        (0.5, "class number"),
        (True, "class number"),
        ([0, 1], "2 targets"),
        ([0] * 101, "101 targets"),
    ],
)
def test_refused_targets(target, message):
    with pytest.raises(feint.InputError, match=message):
        feint.attack(toy.net(), toy.samples(), feint.Linf(0.1), FGSM(), target=target)


def test_no_module_can_shadow_an_export():
    modules = {module.name for module in pkgutil.iter_modules(feint.__path__)}
    assert modules & set(feint.__all__) == set(feint._PACKAGES)
    assert all(getattr(feint, name) for name in feint.__all__)


def test_help_needs_no_torch_and_a_job_in_memory_no_heavy_library():
    program = """
import sys
import feint.cli
assert feint.cli.main(["--help"]) == 0
assert feint.cli.main(["evaluate", "m", "d", "--eps", "x"]) == 2
assert not {"torch", "numpy", "rich"} & set(sys.modules)
import torch
str(feint.evaluate(torch.nn.Linear(4, 2), torch.rand(8, 4), feint.Linf(0.5), effort="quick"))
assert not {"scipy", "matplotlib", "jinja2", "rich", "PIL", "feint.evaluation.runs"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_a_target_is_named_as_class_folders_are():
    model = Published(toy.net(classes=4), card=Card(class_names=["tench, Tinca tinca", "crane", "sea lion", "crane"]))
    x, _ = toy.samples(3)
    result = feint.attack(model, x, feint.Linf(0.1), FGSM(), target=["tench", "Sea_lion", "tench"])
    assert result.rows.target.tolist() == [0, 2, 0]
    with pytest.raises(feint.InputError, match=r"fits the classes \[1, 3\]"):
        feint.attack(model, x, feint.Linf(0.1), FGSM(), target="crane")


def test_an_attack_refuses_a_union(tmp_path):
    with pytest.raises(feint.InputError, match="one norm"):
        feint.attack(toy.net(), toy.samples(), feint.Union(feint.Linf(0.1), feint.L2(1)), FGSM(), out=tmp_path)


def test_a_grid_that_the_inputs_are_not_on_is_refused():
    x, y = toy.samples()
    x[-1] += 0.4 / 255
    with pytest.raises(feint.InputError, match="grid of 256"):
        feint.evaluate(toy.net(), (x, y), feint.Linf(8 / 255, levels=256))
