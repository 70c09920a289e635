"""Every job on a GPU, against its answer on the processor."""

import copy
import warnings
from dataclasses import fields

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint import attacks, defenses, demo, training
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.norms import THREATS
from feint.core.run import search
from feint.evaluation.search.climb import Climb, Recipe
from feint.twin import Views

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

LINF = feint.Linf(0.22)
BUDGETS = {"Linf": 0.22, "L2": 2, "L1": 10, "L0": 8, "Pixels": 8}
OTHERS = {"Rotation": feint.Rotation(20, 2), "Flow": feint.Flow(0.5), "Patch": feint.Patch(5)}
SHORT = {"steps": 20, "queries": 200, "rounds": 2, "epochs": 1}


@pytest.fixture(scope="module")
def data():
    return tuple(part[:40] for part in demo.digits())


def short(method):
    return method(**{f.name: SHORT[f.name] for f in fields(method) if f.name in SHORT})


def both(job, net, data, slack=2):
    """The job's result on the GPU, which must be near that on the processor and hold when scored again."""
    reference, net, (x, y) = job(net, data), copy.deepcopy(net).cuda(), (part.cuda() for part in data)
    result = job(net, (x, y))
    assert result.settings.device == "cuda:0"
    assert result.adversarial.is_cuda
    assert result.counts["error"] == 0
    assert abs(result.robust_accuracy - reference.robust_accuracy) * result.samples <= slack + 1e-9
    if result.samples == len(y) and not (result.rows.robust % 1).any() and not result.settings.smoothing:
        assert np.array_equal((net(result.adversarial).argmax(1) == y).cpu(), result.rows.robust[:, -1] == 1)
    return result


@pytest.mark.parametrize(
    "threat",
    [
        *(THREATS[norm.lower()](eps) for norm, eps in BUDGETS.items()),
        *OTHERS.values(),
        feint.L2(),
        [feint.Linf(0.1), LINF],
        feint.Union(LINF, feint.L2(2)),
        feint.BlindSpot(LINF),
        feint.Physical(LINF),
    ],
    ids=str,
)
def test_evaluate(threat, data):
    both(lambda *job: feint.evaluate(*job, threat, effort="quick"), demo.robust_model(), data, slack=4)


def test_a_function_is_where_its_data_is(data):
    net = demo.robust_model().cuda()
    results = [feint.evaluate(model, [part.cuda() for part in data], LINF) for model in (net, lambda x: net(x))]
    assert results[0].robust_accuracy == results[1].robust_accuracy


@pytest.mark.parametrize(
    "name",
    [name for name, method in (attacks.METHODS | attacks.FITTED).items() if {*method.norms} & {*BUDGETS, *OTHERS}],
)
def test_attacks(name, data):
    method = attacks.by_name(name)
    norm = next(norm for norm in method.norms if norm in BUDGETS | OTHERS)
    threat = OTHERS.get(norm) or THREATS[norm.lower()](BUDGETS[norm])
    both(lambda *job: feint.attack(*job, threat, short(method)), demo.plain_model(), data)


@pytest.mark.parametrize(
    "options",
    [{"method": method} for method in ("ibp", "crown-ibp", "wong-kolter", "crown", "alpha-crown", "lipschitz")]
    + [{"prove": 0.5}, {"method": "milp", "prove": 0.5}, {"sigma": 0.25, "draws": 2000}],
    ids=str,
)
def test_certify(options, data):
    threat, counts = feint.L2(0.3) if "sigma" in options else feint.Linf(0.2), []

    def job(net, data):
        counts.append((result := feint.certify(net, data, threat, effort="standard", **options)).counts["certified"])
        return result

    both(job, demo.certified_model(), [part[:12] for part in data])
    assert abs(counts[0] - counts[1]) <= 1


@pytest.mark.parametrize("name", sorted(set(training.METHODS) - {"boxcrops"}))
def test_training(name):
    torch.manual_seed(0)
    x, y = demo.digits("train")
    threat = feint.L2(0.3) if name in ("lmt", "groupsort", "nonexpansive", "smoothing") else feint.Linf(0.02)
    trained = feint.train(demo.network(), (x, y), threat, name, epochs=2, limit=1000, validation=20, device="cuda")
    assert all(tensor.is_cuda for tensor in trained.model.tensors())
    assert trained.result.clean_accuracy > 0.2


@pytest.mark.parametrize("name", sorted(set(defenses.methods()) - {"consensus"}))
def test_defenses(name, data):
    net, defense = demo.plain_model().cuda(), defenses.parse(name)
    if hasattr(defense, "fit"):
        defense = defense.fit(net, demo.digits("train"), feint.Linf(0.3), limit=400, epochs=1)
    result = feint.attack(feint.defend(net, defense), data, feint.Linf(0.3), attacks.PGD(steps=5), limit=8)
    assert (result.settings.device, result.counts["error"]) == ("cuda:0", 0)


def test_a_stored_run_repeats_and_holds_up(data, tmp_path):
    net = demo.robust_model()
    runs = [feint.evaluate(net, data, LINF, device="cuda", out=tmp_path / name) for name in "ab"]
    assert torch.equal(runs[0].adversarial, runs[1].adversarial)
    assert feint.check(tmp_path / "a", net, data, device="cuda").passed


def views_of(net, x):
    model = Model(net.cuda()).bind(x)
    with model.borrowed():
        views = Views(model, x, LINF)
        views.soften_for(LINF)
    return views


def gradient(views, x, times=1):
    x = x.clone().requires_grad_()
    with views.model.borrowed():
        return [torch.autograd.grad(views.fast.forward(x)[:, 0].sum(), x)[0] for _ in range(times)][-1]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_a_replayed_pass_equals_the_eager_one_at_any_softness(activation, data):
    net, x = demo.robust_model(), data[0][:16].cuda()
    net[1] = activation()
    views = views_of(net, x)
    for softness in (0, 0.5, 2):
        fresh = views_of(net, x)
        views.softness.value = fresh.softness.value = softness
        assert torch.equal(gradient(views, x, times=4), gradient(fresh, x))
    assert views.fast.forward.replays > 0 == fresh.fast.forward.replays


def test_two_replayed_passes_keep_their_own_gradients(data):
    one, other = data[0][:32].cuda().split(16)
    views = views_of(demo.robust_model(), one)
    expected = [gradient(views, x, times=3) for x in (one, other)]
    inputs = [x.clone().requires_grad_() for x in (one, other)]
    found = torch.autograd.grad(sum(views.fast.forward(x)[:, 0].sum() for x in inputs), inputs)
    assert all(map(torch.equal, found, expected, strict=True))


def test_a_graph_outlasts_the_shard_that_made_it(data):
    x = data[0][:16].cuda()
    views = views_of(nn.Sequential(demo.robust_model(), nn.Unflatten(1, (1, 10)), nn.Conv1d(1, 1, 1), nn.Flatten()), x)
    expected = gradient(views, x, times=4)
    litter = [torch.full((size,), torch.nan, device="cuda") for size in (1, 100, 10_000) for _ in range(100)]
    assert torch.equal(gradient(views, x), expected) and litter


def test_a_model_that_reads_values_on_the_host_is_not_replayed(data):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = demo.robust_model()

        def forward(self, x):
            return self.net(x) if x.max() <= 1 else -self.net(x)

    both(lambda *job: feint.evaluate(*job, LINF), Branching(), data)


@pytest.mark.parametrize("name", ["climb", "PGD", "APGD", "Square", "FMN"])
def test_the_host_waits_for_the_gpu_only_every_few_steps(name, data):
    x, y = (part.cuda() for part in data)
    views = views_of(demo.robust_model(), x)

    def waits(steps):
        if name == "climb":
            attack = Climb(Recipe(steps, softness=1), views.softness, 1, lambda *_: None)
        else:
            attack = attacks.by_name(name)(**{"queries" if name == "Square" else "steps": steps})
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                search(attack, views.fast, feint.Linf(0.01), x, Goal(y), np.arange(len(x)), stop_early=False)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(seen)

    waits(16)
    assert waits(80) - waits(16) <= 64 // 8 + 2 * 64 // 32 + 2  # to drop finished rows, and to check the graph
