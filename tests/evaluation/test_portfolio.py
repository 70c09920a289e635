"""The search adapts to the model during a run, and its audit can prove it wrong."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.core.result import AUDIT
from feint.evaluation.search import portfolio
from feint.evaluation.search.climb import Recipe
from feint.twin import Views

pytestmark = pytest.mark.usefixtures("search_alone")


class ScaledLinear(nn.Module):
    """A linear classifier times a positive scale that depends on the input, so its decisions stay linear.

    The margin rises fastest by shrinking the scale, which never changes the prediction.
    """

    def __init__(self, steepness, class_count=6):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.steepness = nn.Linear(40, class_count), steepness
        self.linear.bias.data = -0.5 * self.linear.weight.data.sum(1)
        self.register_buffer("direction", torch.randn(40).sign())

    def forward(self, x):
        return self.linear(x) * (self.steepness * (x - 0.5) @ self.direction).clamp(-40, 40).exp()[:, None]


def build_case(model, sample_count=80):
    """Return data, a threat that leaves half of the samples robust, and their exact distances."""
    x = 0.5 + 0.2 * (torch.rand(sample_count, 40, generator=torch.Generator().manual_seed(1)) - 0.5)
    x -= ((x - 0.5) @ model.direction)[:, None] * model.direction / 40
    logits, weight = model.linear(x).detach(), model.linear.weight.detach()
    y = logits.argmax(1)
    distances = (logits.amax(1, keepdim=True) - logits) / torch.cdist(weight[y], weight, p=1)
    distances = distances.nan_to_num(torch.inf).amin(1).numpy()
    return (x, y), feint.Linf(float(np.median(distances))), distances


def get_audit(result):
    (audit,) = (check for check in result.checks if check.name == AUDIT)
    return audit


def replace_portfolio(monkeypatch, recipe):
    """Leave the search nothing but `recipe`."""
    recipes = {"only": recipe}
    weak = replace(portfolio.get_portfolio("Linf"), opening=recipes, targeted=recipe, restarts=recipes)
    monkeypatch.setattr(portfolio, "get_portfolio", lambda norm: weak)
    for name in ("LONG", "POLISH", "LAST"):
        monkeypatch.setattr(portfolio, name, recipe)


@pytest.mark.parametrize(
    ("class_count", "effort"), [(3, "quick"), (6, "quick"), (3, "standard"), (6, "standard"), (100, "standard")]
)
def test_exact_where_the_margin_follows_the_scale_of_the_logits(class_count, effort):
    model = ScaledLinear(30, class_count)
    data, threat, distances = build_case(model)
    assert feint.attack(model, data, threat, feint.attacks.PGD(loss="margin")).counts["broken"] <= 30
    result = feint.evaluate(model, data, threat, effort=effort)
    assert np.array_equal(result.status == "unbroken", distances > threat.eps)


def test_distances_are_exact_where_the_margin_follows_the_scale_of_the_logits():
    model = ScaledLinear(8)
    data, _, distances = build_case(model, 20)
    assert np.allclose(feint.evaluate(model, data, feint.Linf()).rows.distance, distances, rtol=0.01, atol=1e-5)


def test_the_audit_escalates_an_attack_that_the_portfolio_lacks(monkeypatch):
    replace_portfolio(monkeypatch, Recipe(4, softness=0))
    model = ScaledLinear(30)
    data, threat, distances = build_case(model)
    result = feint.evaluate(model, data, threat)
    assert result.broken_by["APGD-T"] > get_audit(result).tried / 2
    assert np.array_equal(result.status == "unbroken", distances > threat.eps)


def test_an_audit_that_keeps_breaking_samples_leaves_a_doubt(monkeypatch):
    class Lottery(feint.attacks.Attack):
        """Succeeds on a random tenth of the rows, however often it has run."""

        def search(self, run):
            lucky = run.random.fractions(1) < 0.1
            gradient = run.gradient(run.x, lambda scores, goal: goal.gain(scores))[1]
            run.score(run.project(run.x + lucky * gradient.sign()))
            yield

    replace_portfolio(monkeypatch, Recipe(0, softness=0, noise=0))
    monkeypatch.setattr(portfolio, "SCREENING", Recipe(0, softness=0, step_size=0, last_step_size=0, noise=0))
    monkeypatch.setattr(portfolio, "build_audit_attacks", lambda *arguments: {"lottery": Lottery()})
    monkeypatch.setattr("feint.evaluation.search.checks.square", lambda *arguments, **options: None)
    monkeypatch.setattr("feint.evaluation.search.gradients.GradientSearch._run_rounds", lambda *arguments: 0)
    monkeypatch.setattr("feint.evaluation.search.gradients.GradientSearch.trial_size", 100)
    model = ScaledLinear(0)
    data, _, distances = build_case(model, 300)
    result = feint.evaluate(model, data, feint.Linf(2 * float(distances.max())))
    assert get_audit(result).doubts > 0 and any(AUDIT in doubt for doubt in result.summary.doubts)


def test_an_ordinary_model_has_no_doubt_and_a_bound_on_the_remaining_error():
    model = ScaledLinear(0)
    result = feint.evaluate(model, *build_case(model)[:2])
    assert (get_audit(result).tried, get_audit(result).doubts) == (16, 0)
    assert not result.summary.doubts and "at most" in str(result)


def test_the_minimum_work_falls_with_the_cost_of_the_model(monkeypatch):
    model = ScaledLinear(0)
    (x, y), _, distances = build_case(model)
    index = distances.argsort()[-1:]
    job = model, (x[index], y[index]), feint.Linf(float(distances.max()) / 2)
    cheap = feint.evaluate(*job).least_effort.backward
    monkeypatch.setattr(Views, "flops", 10**10)
    expensive = feint.evaluate(*job).least_effort.backward
    assert expensive < 300 and cheap > 4 * expensive


def test_classes_with_a_score_of_minus_infinity_do_not_disable_the_normalized_loss():
    model = ScaledLinear(30)
    data, threat, distances = build_case(model)
    result = feint.evaluate(lambda x: nn.functional.pad(model(x), (0, 2), value=-torch.inf), data, threat)
    assert np.array_equal(result.status == "unbroken", distances > threat.eps)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_process_still_returns_freed_memory_after_a_call():
    script = """
import pathlib, numpy, torch, feint
def get_resident_pages():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1])
feint.evaluate(torch.nn.Linear(4, 3), (torch.rand(4, 4), torch.arange(4) % 3), feint.Linf(0.1), effort="quick")
before = get_resident_pages()
blocks = [numpy.ones(20 << 20, numpy.uint8) for _ in range(20)]
peak = get_resident_pages()
del blocks
assert get_resident_pages() - before < (peak - before) / 4
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("flops", [10**4, 10**10])
@pytest.mark.parametrize("limit", [{}, {"max_queries": 10**7}], ids=["whole", "ramped"])
def test_a_class_with_the_lowest_logit_and_the_steepest_gradient_is_found(limit, flops, monkeypatch):
    monkeypatch.setattr(Views, "flops", flops)
    torch.manual_seed(0)
    model, x = nn.Linear(40, 10).requires_grad_(False), 0.5 + 0.02 * torch.randn(30, 40)
    model.weight[9] *= 30
    model.bias.copy_(-0.5 * model.weight.sum(1))
    model.bias[0] += 1
    model.bias[9] -= 1.2 * model(x)[:, 9].max()
    logits, y = model(x), torch.zeros(30).long()
    distances = ((logits[:, :1] - logits) / (model.weight - model.weight[0]).abs().sum(1))[:, 1:].amin(1).numpy()
    eps = float(np.quantile(distances, 0.25))
    result = feint.evaluate(model, (x, y), feint.Linf(eps), **limit)
    assert np.array_equal(result.status == "unbroken", distances > eps)


def test_the_audit_of_a_smaller_budget_does_not_count_towards_the_bound():
    model = ScaledLinear(0)
    data, threat, _ = build_case(model)
    result = feint.evaluate(model, data, [feint.Linf(threat.eps / 2), threat])
    assert get_audit(result).tried == 16 and sum(check.name.startswith(AUDIT) for check in result.checks) == 2
