import csv
import io
import json

import numpy as np
import pytest
import toy

import feint
from feint.attacks import FGSM, PGD, CarliniWagner
from feint.core.chance import mismatch
from feint.core.result import Check
from feint.core.statistics import mcnemar, wilson
from feint.core.text import printable


def test_wilson_matches_newcombes_examples():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert wilson(1, 20)[1] == 1


def test_mcnemar_is_the_binomial_tail():
    assert mcnemar(0, 0) == mcnemar(4, 4) == 1
    assert mcnemar(6, 0) == 2 / 64
    assert mcnemar(2, 8) == mcnemar(8, 2) == 2 * 56 / 1024
    assert mcnemar(5100, 4900) == pytest.approx(0.0466, abs=1e-4)


def test_the_summary_says_what_was_found_and_what_is_in_doubt():
    x, y = toy.samples()
    result = feint.attack(toy.net(), (x, y), feint.Linf(toy.EPS), PGD(steps=7))
    result.checks = [Check("More steps gain nothing", 20, 2, "It may be lower."), Check("Fine", 5, 0, "")]
    left = toy.robust(x, y, toy.EPS).sum()
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert lines[0] == "Sequential: PGD, 100 samples"
    assert lines[1] == "Clean accuracy 90.0% 95% interval 82.6% to 94.5%"
    assert lines[2].startswith(f"Robust accuracy, Linf 4/255 {left}.0%")
    assert lines[4].startswith("Unreliable") and "unreliable" in result.summary.verdict
    assert lines[5] == 'In doubt "More steps gain nothing" failed on 2 of 20 tried. It may be lower.'
    assert "upper bound" in lines[6]
    assert lines[7] == f"Broken by PGD ({90 - left})"
    assert lines[8].startswith(f"Unbroken {left} samples, each after at least 7 gradients")
    assert "certified" not in str(result).lower()
    assert f"{left}.0%" in result._repr_html_()


def test_errors_come_first_and_exports_stay_strict():
    x, y = toy.samples()
    x[[3, 7], 0, 0, 0] = 1
    result = feint.attack(toy.Faulty(), (x, y), feint.Linf(toy.EPS), FGSM())
    assert "on 2 samples (the first is row 3)" in str(result).splitlines()[1]
    figures = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert figures["samples"] == 100 and figures["clean_accuracy"] == 0.88 and figures["counts"]["error"] == 2
    assert figures["certified_accuracy"] == 0 and figures["median_distance"] is None
    table = list(csv.DictReader(io.StringIO(result.to_csv())))
    assert [row["status"] for row in table] == result.status.tolist()
    assert np.mean([float(row["robust_4/255"]) for row in table]) == figures["robust_accuracy"]
    assert table[3]["margin"] == ""


def test_without_a_budget_the_figure_is_the_median_distance():
    model, (x, _) = toy.net(), toy.samples(21)
    result = feint.attack(model, x, feint.L2(), CarliniWagner(steps=100, rounds=4))
    exact = model(x).diff().abs().median() / model[1].weight.diff(dim=0).norm()
    assert result.median_distance == pytest.approx(exact.item(), rel=0.05)
    assert "Median distance, L2" in str(result) and "Robust accuracy" not in str(result)


LABELS = np.arange(200) % 9
SWAPS = np.array([0, 1, 2, 5, 3, 4, 8, 6, 7])


@pytest.mark.parametrize(
    ("labels", "predictions", "cause"),
    [
        (LABELS + 1, LABELS, "labels seem to count from 1: with each label 1 less, it is right on 100.0%"),
        (LABELS, LABELS + 1, "model seems to count from 1"),
        (LABELS, SWAPS[LABELS], "another order than in training"),
        (LABELS, LABELS * 0 + 3, "answers class 3 for every sample"),
        (LABELS, np.random.default_rng(0).integers(0, 10, 200), "missing normalisation"),
    ],
)
def test_the_cause_of_a_low_clean_accuracy(labels, predictions, cause):
    assert cause in mismatch(labels, predictions, 10)


def test_a_weak_model_and_a_tiny_sample_raise_no_alarm():
    assert mismatch(LABELS, np.where(np.arange(200) % 5 < 2, LABELS, 9), 10) is None
    assert mismatch(np.array([1]), np.array([0]), 10) is None


def test_chance_is_said_first():
    x, y = toy.samples()
    lines = str(feint.attack(toy.net(), (x, 1 - y), feint.Linf(0.1), FGSM())).splitlines()
    assert "Warning" in lines[1] and "right on 10.0%" in lines[1] and "another order" in lines[1]


def test_errors_are_not_robust_at_any_distance():
    x, y = toy.samples(21)
    result = feint.attack(toy.net(), (x, y), feint.L2(), CarliniWagner(steps=20, rounds=2))
    rows, failed = result.rows, np.arange(21) < 11
    rows.status[failed], rows.distance[failed], rows.robust[failed] = "error", np.inf, 0
    assert result.median_distance == 0
    assert result.accuracy_at(0) == rows.clean[~failed].sum() / 21
    assert result.curve[-1].accuracy == result.robust_accuracy


def test_a_random_models_accuracy_at_its_budget_is_the_figure():
    result = feint.attack(toy.Noisy(), toy.samples(), feint.Linf(toy.EPS), FGSM())
    assert result.accuracy_at(toy.EPS) == result.robust_accuracy < result.clean_accuracy


def test_a_target_is_said_and_its_own_class_is_left_out_of_the_median():
    model, (x, y) = toy.net(), toy.samples(41)
    result = feint.attack(model, (x, y), feint.L2(), CarliniWagner(steps=100, rounds=4), target=1)
    exact = (-model(x).diff()[y == 0]).clamp_min(0).quantile(0.5) / model[1].weight.diff(dim=0).norm()
    assert result.median_distance == pytest.approx(exact.item(), rel=0.05)
    assert f"the {int((y == 0).sum())} samples of other classes" in result.summary.verdict
    text = " ".join(str(result).split())
    assert "towards class 1" in text and "Only the target counts" in text
    assert f"Not attacked {int(y.sum())} samples" in text


@pytest.mark.parametrize(("eps", "warned"), [(0.03, True), (8, False), (0, False)])
def test_a_budget_for_another_scale_is_said_first(eps, warned):
    x, y = toy.samples()
    result = feint.attack(toy.net(), (x * 255, y), feint.Linf(eps), FGSM(), bounds=(0, 255), std=255)
    assert [text.endswith("use 7.65.") for text in result.summary.warnings] == [True] * warned
    assert "from 0 to 255" in str(result)


def test_everyday_names_are_not_escaped():
    name = "9.41\u202fAM\xa0\u732b\u3000\u0645\u200c\u0647.png"
    assert printable(name) == name
    assert printable("a\u202e\x9b\n\u2028") == "a\\u202e\\x9b\\n\\u2028"
