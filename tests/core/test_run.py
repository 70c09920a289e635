from dataclasses import dataclass

import numpy as np
import pytest
import torch
from attacks.bench import Linear, searched

from feint.attacks import FGSM, PGD, Attack, HopSkipJump, Run, Square
from feint.core import run as engine
from feint.core.goal import Goal
from feint.core.losses import margin
from feint.core.model import Model
from feint.core.norms import L2, Linf
from feint.core.oracle import Oracle
from feint.core.random import Random


def threshold(x):
    """Class 1 once the first entry passes a half; NaN past 0.9."""
    return torch.stack([torch.full_like(x[:, 0], 0.5), x[:, 0].where(x[:, 0] <= 0.9, torch.nan)], 1)


@dataclass(frozen=True)
class Creep(Attack):
    def search(self, run):
        run.state.point = run.x
        for _ in range(20):
            run.state.point = run.project(run.state.point + 0.01)
            run.score(run.state.point)
            yield


X = (0.505 - 0.01 * torch.arange(1, 31))[:, None]
Y = torch.zeros(30, dtype=torch.long)


def test_each_row_stops_at_its_first_success():
    heard = []
    found = searched(threshold, X, Y, Linf(0.3), Creep(), progress=heard.append)
    assert found.forward.tolist() == [*range(1, 21), *[20] * 10]
    assert found.x[:20].numpy() == pytest.approx(0.505, abs=1e-5)
    assert found.x[20:].numpy() == pytest.approx(X[20:].numpy() + 0.2, abs=1e-5)
    assert sum(heard) == 30


@pytest.mark.parametrize(("options", "passes"), [({"stop_early": False}, 20), ({"draws": 3}, 60)])
def test_rows_go_on_when_asked_to_or_when_the_model_is_random(options, passes):
    found = searched(threshold, X, Y, Linf(0.3), Creep(), **options)
    assert (found.forward == passes).all()
    assert torch.allclose(found.x, X + 0.2)


@pytest.mark.parametrize("attack", [PGD(steps=10), Square(queries=50), HopSkipJump(queries=200)], ids=repr)
def test_pools_change_nothing(attack, monkeypatch):
    net = Linear()
    x, y = net.samples()
    whole = searched(net, x, y, L2(0.1), attack)
    monkeypatch.setattr(engine, "_POOL_ENTRIES", 1)
    parts = searched(net, x, y, L2(0.1), attack, batch=5)
    assert torch.equal(whole.x, parts.x) and torch.equal(whole.forward, parts.forward)


@pytest.fixture
def run():
    x = torch.full((3, 1), 0.4)
    return Run(Oracle.exact(Model(threshold).bind(x)), Linf(0.2), x, Goal(Y[:3]), np.arange(3))


def test_probes_cost_queries_and_are_never_examples(run):
    where = torch.tensor([[True, True], [True, False], [False, False]])
    assert torch.equal(run.decide(torch.full((3, 2, 1), 0.8), where=where, probe=True), where)
    assert run.decide(torch.full((3, 1), 0.8), probe=True).all()
    assert run.found.forward.tolist() == [3, 2, 1]
    assert torch.equal(run.found.x, run.x) and run.live.all()


def test_rows_left_out_or_finished_cost_nothing(run):
    run.finish(torch.tensor([True, False, False]))
    assert run.decide(run.x + 0.2, where=torch.tensor([True, True, False])).tolist() == [False, True, False]
    assert run.found.forward.tolist() == [0, 1, 0]


def test_nan_meets_no_goal_and_ends_the_row(run):
    assert run.decide(torch.tensor([[0.95], [0.6], [0.45]])).tolist() == [False, True, False]
    assert run.found.gain.tolist() == pytest.approx([torch.inf, 0.1, -0.05])
    assert run.live.tolist() == [False, False, True]


def test_one_nan_in_a_gradient_spares_the_other_entries():
    x = torch.tensor([[0.0, 0.4]])
    found = searched(lambda x: threshold(x[:, 1:] + 0 * x[:, :1].sqrt()), x, Y[:1], Linf(0.2), FGSM())
    assert found.x[0].tolist() == pytest.approx([0, 0.6])


def test_each_probe_is_measured_against_the_goal_of_its_row(run):
    run.goal = Goal(torch.tensor([0, 1, 0]))
    values = run.measure(torch.tensor([0.6, 0.8]).expand(3, 2)[..., None], margin, probe=True)
    assert torch.allclose(values, torch.tensor([[0.1, 0.3], [-0.1, -0.3], [0.1, 0.3]]))


def test_a_merit_ranks_the_successes_and_says_when_to_stop(run):
    run.merit = lambda scores, goal: 0.01 - (scores[:, 1] - 0.55).abs()
    for inputs in ([0.6, 0.52, 0.6], [0.57, 0.6, 0.55], [0.49, 0.49, 0.49]):
        run.score(torch.tensor(inputs)[:, None])
    assert run.found.x[:, 0].tolist() == pytest.approx([0.57, 0.52, 0.55])
    assert run.live.tolist() == [True, True, False]


def test_probe_noise_is_the_same_however_it_is_split():
    whole, parts = (Random(keys, torch.device("cpu")) for keys in (np.arange(3), np.array([2])))
    noise = whole.probes("normal", 5, 400)
    assert torch.equal(noise[2:], torch.cat([parts.probes("normal", count, 400) for count in (2, 3)], 1))
    assert (noise.flatten(0, 1).corrcoef() - torch.eye(15)).abs().max() < 0.2
