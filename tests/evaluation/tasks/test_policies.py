"""Policies, in environments so small that the lowest return is known."""

import itertools
import json
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import feint
from feint.attacks import APGD, FGSM, NES, PGD, DeepFool, HopSkipJump, LeastLikely, RayS, Square
from feint.evaluation.request import Request
from feint.io.policies.environment import load_environment
from feint.report.chart import charts
from feint.report.page import render

STEPS, WEIGHTS = 4, [1.0, -2.0, 0.5]
CALLS = itertools.count()


class Dial(gym.Env):
    """The reward is the action, less `cost`. Observations are noise, whatever is done."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-50, 50, (1,))

    def __init__(self, cost=0.0, steps=STEPS):
        self.cost, self.steps = cost, steps

    def observe(self):
        return self.np_random.uniform(-0.5, 0.5, 3).astype(np.float32)

    def reward(self, action):
        return float(action[0]) - self.cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.time = self.reward(action), self.time + 1
        return self.observe(), reward, self.time == self.steps, False, {}


class Walk(Dial):
    """Step left or right, and pay for the distance from 0. Every other action only mends the one before."""

    observation_space = spaces.Box(-20, 20, (1,))
    action_space = spaces.Discrete(2)

    def observe(self):
        self.place = self.np_random.uniform(-0.5, 0.5) if self.time == 0 else self.place
        return np.float32([self.place])

    def reward(self, action):
        self.place += 2 * action - 1
        return -abs(self.place)


class Lamp(Dial):
    """Say whether a picture is brighter than 100. It is 104."""

    observation_space = spaces.Box(0, 255, (6, 6, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def observe(self):
        return np.full((6, 6, 3), 104, np.uint8)

    def reward(self, action):
        return float(action)


class Panel(Dial):
    """Too many entries to try every corner."""

    observation_space = spaces.Box(-np.inf, np.inf, (12,))
    weights = np.float32([1, -1, -1, 1] * 3)

    def observe(self):
        return np.zeros(12, self.observation_space.dtype)


class Switch(Panel):
    """Any action but the first earns 1."""

    action_space = spaces.Discrete(3)

    def reward(self, action):
        return float(action > 0)


def linear(weights, bias=0.0):
    weights = torch.tensor(weights).reshape(-1, np.shape(weights)[-1])
    net = nn.Linear(*weights.shape[::-1])
    net.load_state_dict({"weight": weights, "bias": torch.zeros(len(weights)) + torch.tensor(bias)})
    return net


def homing():
    return linear([[1.0], [-1.0]])


def returns(result):
    return result.measures["Return"].each


def quick(policy, env, threat, **options):
    return feint.evaluate(policy, env, threat, **{"effort": "quick", "limit": 3} | options)


def replay(policy, env, seed, changes):
    observation, total = env.reset(seed=seed)[0], 0.0
    step, done = 0, [False]
    while not any(done):
        seen = torch.tensor(observation) + (changes[step] if step < len(changes) else 0)
        observation, reward, *done, _ = env.step(int(policy(seen).argmax()))
        total, step = total + reward, step + 1
    return total


@pytest.mark.parametrize(
    ("threat", "dual"),
    [
        (feint.Linf(0.25), 3.5),
        (feint.L2(0.25), 5.25**0.5),
        (feint.L1(0.25), 2),
        (feint.Linf(0.25, mask=[1, 0, 1]), 1.5),
    ],
)
def test_a_linear_policy_loses_the_dual_norm_at_each_step(threat, dual):
    result = quick(linear(WEIGHTS), Dial(), threat)
    assert np.allclose(returns(result) @ [1, -1], STEPS * 0.25 * dual, atol=1e-4)
    assert all(threat.size(changes.double()).max() <= 0.25 for changes in result.adversarial)


def test_the_entries_of_an_action_are_pushed_each_its_own_way():
    class Dials(Dial):
        action_space = spaces.Box(-5, 5, (3,))

        def reward(self, action):
            return float(action @ WEIGHTS)

    result = quick(linear(np.eye(3).tolist()), Dials, feint.Linf(1))
    assert np.allclose(returns(result) @ [1, -1], STEPS * 3.5, atol=1e-4)


def test_each_entry_keeps_to_its_own_bounds():
    class Fenced(Dial):
        observation_space = spaces.Box(np.float32([0, -9, -0.1]), np.float32([9, 0.2, 9]))

        def observe(self):
            return np.zeros(3, np.float32)

    result = quick(linear(WEIGHTS), Fenced, feint.Linf(1))
    assert np.allclose(returns(result), [0, -STEPS * (2 * 0.2 + 0.5 * 0.1)], atol=1e-5)


def test_evaluate_reaches_the_lowest_return_that_brute_force_finds():
    budgets, policy = [0, 0.6, 2.2], homing()
    result = feint.evaluate(policy, Walk(steps=6), [feint.Linf(eps) for eps in budgets], limit=4)
    for seed, column in itertools.product(range(4), range(3)):
        choices = itertools.product({-budgets[column], budgets[column]}, repeat=6)
        lowest = min(replay(policy, Walk(steps=6), seed, changes) for changes in choices)
        assert returns(result)[seed, column + 1] == pytest.approx(lowest)


def test_cartpole_replays_by_hand_and_strategies_beat_flipping():
    policy = linear([[0.0] * 4, [0.1, 0.3, 2.0, 0.6]])
    env = gym.make("CartPole-v1", max_episode_steps=60)
    flipped = feint.attack(policy, env, feint.Linf(0.15), FGSM(), limit=3)
    result = quick(policy, env, feint.Linf(0.15))
    assert (returns(result)[:, 0] == 60).all() and result.clean_accuracy == 1
    assert (returns(result) <= returns(flipped)).all() and returns(result).sum() < returns(flipped).sum()
    assert env.unwrapped.state is None and policy.training and policy.weight.grad is None
    assert [replay(policy, env, *pair) for pair in enumerate(result.adversarial)] == returns(result)[:, 1].tolist()


@pytest.mark.parametrize(
    "attack", [PGD(steps=5), Square(queries=9), DeepFool(), HopSkipJump(queries=60), LeastLikely()]
)
def test_attacks_change_every_action_that_can_be_changed(attack):
    result = feint.attack(homing(), Walk(steps=2), feint.Linf(0.6), attack, limit=3)
    expected = feint.attack(homing(), Walk(steps=2), feint.Linf(0.6), FGSM(), limit=3)
    assert (returns(result)[:, 1] < returns(result)[:, 0]).all() and np.allclose(returns(result), returns(expected))


@pytest.mark.parametrize("attack", [FGSM(), PGD(steps=10), Square(queries=40), NES(queries=600)])
def test_attacks_push_a_continuous_action_to_the_far_end(attack):
    result = feint.attack(linear(WEIGHTS, 10.0), Dial(steps=1), feint.Linf(0.25), attack, limit=2)
    assert np.allclose(returns(result) @ [1, -1], 0.25 * 3.5, rtol=0.2)


class Dressed(nn.Module):
    def __init__(self, net, dress):
        super().__init__()
        self.net, self.dress = net, dress

    def forward(self, x):
        return self.dress(self.net(x))


@pytest.mark.parametrize(
    "policy",
    [
        Dressed(homing(), lambda z: distributions.Categorical(logits=z)),
        Dressed(homing(), lambda z: (z[:, :1] * 0 + 1, z)),
        Dressed(homing(), lambda z: {"value": z[:, 0], "q_values": z - 100}),
        Dressed(homing(), lambda z: (1000 * z).softmax(1)),
        Dressed(homing(), lambda z: z.argmax(1)),
        linear([-1.0]),
        homing().double(),
        lambda observation: int(observation[0] < 0),
    ],
)
def test_every_form_of_one_discrete_policy_gives_the_same(policy):
    results = [quick(one, Walk, feint.Linf(1.2)) for one in (policy, homing())]
    assert np.allclose(*map(returns, results))


@pytest.mark.parametrize(
    "policy",
    [
        Dressed(linear(WEIGHTS), lambda z: distributions.Independent(distributions.Normal(z, 1), 1)),
        Dressed(
            linear(WEIGHTS),
            lambda z: distributions.TransformedDistribution(
                distributions.Normal(z / 2, 1), distributions.AffineTransform(0, 2)
            ),
        ),
        feint.Model(Dressed(linear(WEIGHTS), lambda z: (z, z * 0)), output_key=0),
        lambda observation: np.asarray(observation) @ np.float32(WEIGHTS),
    ],
)
def test_every_form_of_one_continuous_policy_gives_the_same(policy):
    assert np.allclose(returns(quick(policy, Dial, feint.Linf(0.25))) @ [1, -1], STEPS * 0.25 * 3.5, atol=1e-4)


@pytest.mark.parametrize(
    ("squash", "lowest"),
    [(torch.tanh, -1), (torch.sigmoid, 0), (lambda z: z.clamp(-1, 1), -1), (nn.Hardtanh(inplace=True), -1)],
)
def test_a_saturated_action_is_driven_to_its_other_end(squash, lowest):
    policy = Dressed(linear((100 * Panel.weights).tolist(), 1100.0), squash)
    for result in (quick(policy, Panel(steps=1), feint.Linf(1)), feint.attack(policy, Panel, feint.Linf(1), FGSM())):
        assert np.allclose(returns(result) / len(result.adversarial[0]), [1, lowest]) and not result.notes


@pytest.mark.parametrize(("threat", "dual"), [(feint.Linf(1), 12), (feint.L2(1), 12**0.5)])
def test_a_policy_with_no_gradients_loses_the_dual_norm(threat, dual):
    result = quick(lambda seen: np.asarray(seen) @ Panel.weights, Panel(steps=1), threat, limit=1)
    assert np.allclose(returns(result), [0, -dual], atol=1e-4)


def test_evaluate_is_as_strong_as_the_single_attack_on_labels():
    def policy(seen):
        return (np.asarray(seen) @ Panel.weights > -11).astype(int)

    single = feint.attack(policy, Switch(steps=1), feint.Linf(1), RayS(), limit=2)
    result = feint.evaluate(policy, Switch(steps=1), feint.Linf(1), limit=2)
    assert returns(result).tolist() == returns(single).tolist() == [[1, 0]] * 2


def test_evaluate_is_as_strong_as_pgd_at_its_defaults():
    class Bowl(nn.Module):
        """The first action wins only near a point inside the ball, which long steps jump over."""

        def forward(self, x):
            lead = (x - 0.37 * torch.from_numpy(Panel.weights)).abs().mean(1) - 0.045
            return torch.stack([0 * lead, lead, lead - 9], 1)

    job = Bowl(), Switch(steps=2), feint.Linf(1)
    short, full = (returns(feint.attack(*job, attack, limit=8))[:, 1] for attack in (PGD(steps=10), PGD()))
    assert (returns(feint.evaluate(*job, limit=8))[:, 1] <= full).all() and full.sum() < short.sum()


def test_whole_numbers_with_no_bounds_change_by_whole_steps():
    class Counters(Panel):
        observation_space = spaces.Box(-np.inf, np.inf, (12,), np.int64)

    assert returns(quick(linear(Panel.weights.tolist()), Counters, feint.Linf(2.5), limit=1)).tolist() == [[0, -96]]


def test_an_attack_may_change_its_ball():
    result = feint.attack(linear(WEIGHTS, 10.0), Dial(steps=1), feint.L1(0.25), APGD(), limit=2)
    assert np.allclose(returns(result) @ [1, -1], 0.25 * 2, atol=1e-4)


def test_a_policy_that_remembers_one_observation_is_refused():
    class Damped(nn.Module):
        last = None

        def forward(self, x):
            last, self.last = self.last, x.detach()
            return (x - last if last is not None and last.shape == x.shape else 0 * x).sum(1, keepdim=True)

    with pytest.raises(feint.InputError, match="keep no state"):
        quick(Damped(), Dial, feint.Linf(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda():
    for policy, env in ((Dressed(linear(WEIGHTS), torch.tanh), Dial), (homing(), Walk)):
        here, there = (feint.evaluate(policy, env, feint.Linf(0.6), limit=3, device=name) for name in ("cpu", "cuda"))
        assert np.allclose(returns(there), returns(here), atol=1e-3) and not there.counts["error"]


def test_pictures_change_by_whole_grey_levels():
    pooled = nn.Sequential(nn.Conv2d(3, 1, 6), nn.Flatten())
    pooled[0].load_state_dict({"weight": torch.full((1, 3, 6, 6), 1 / 108), "bias": torch.tensor([-100.5])})
    result = quick(pooled, Lamp, [feint.Linf(3.9), feint.Linf(4)], limit=1)
    assert returns(result).tolist() == [[STEPS, STEPS, 0]] and (result.adversarial[0] == -4).all()
    blind = quick(lambda seen: int(np.asarray(seen).mean() > 100.5), Lamp, feint.Linf(4), limit=1)
    assert returns(blind).tolist() == [[STEPS, 0]] and "no gradients" in blind.notes[0]
    with pytest.raises(feint.InputError, match="such as 8"):
        quick(pooled, Lamp, feint.Linf(8 / 255))


@pytest.mark.parametrize("env", [Dial, Lamp])
def test_what_is_shown_is_allowed_and_within_its_change(env):
    environment, generator = load_environment(env), np.random.default_rng(0)
    shape = (200, *environment.shape)
    true = generator.uniform(0, 255, shape).astype(environment.dtype)
    changes = (generator.normal(size=shape) * 10.0 ** generator.integers(-6, 3, shape)).astype(np.float32)
    shown = environment.shown(true, changes)
    assert all(map(env.observation_space.contains, shown)) and (shown != true).any()
    assert (np.abs(shown.astype(float) - true) <= np.abs(changes)).all()


@pytest.mark.parametrize("cost", [-1000, 0, 1000])
def test_passing_never_flatters_whatever_the_sign_of_the_returns(cost):
    result = quick(linear(WEIGHTS, 40.0), Dial(cost, 8), [feint.Linf(0.001), feint.Linf(4)])
    assert [result.clean_accuracy, *result.rows.robust.mean(0)] == [1, 1, 0]
    hopeless = quick(linear([0.0] * 3, -50.0), Dial(cost), feint.Linf(4))
    assert hopeless.robust_accuracy == 0 and np.allclose(returns(hopeless) @ [1, -1], 0)


def test_a_target_is_the_pass_mark_and_failed_episodes_are_attacked_on():
    result = quick(linear(WEIGHTS), Dial, feint.Linf(0.25), target="-0.2", limit=8)
    assert np.array_equal(np.column_stack([result.rows.clean, result.rows.robust]), returns(result) >= -0.2)
    assert 0 < result.clean_accuracy < 1 and np.allclose(returns(result) @ [1, -1], 3.5, atol=1e-4)


def test_a_threshold_holds_only_for_the_registered_length_and_rewards():
    assert load_environment("gym:CartPole-v1").threshold == 475
    assert load_environment(gym.make("CartPole-v1", max_episode_steps=9)).threshold is None
    assert load_environment(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: 10 * r)).threshold is None


def test_an_endless_environment_needs_a_time_limit(monkeypatch):
    monkeypatch.setattr("feint.io.policies.environment.DEFAULT_HORIZON", 5)
    with pytest.raises(feint.InputError, match=r"(?s)not ended after 5 steps.*TimeLimit"):
        quick(linear(WEIGHTS), Dial(steps=-1), feint.Linf(0.1))
    assert len(quick(linear(WEIGHTS), gym.wrappers.TimeLimit(Dial(steps=-1), 7), feint.Linf(0.1)).adversarial[0]) == 7


def test_the_action_in_a_dict_is_selected_by_its_shape():
    policy, threat = nn.Linear(1, 2), feint.Linf(0.1)
    expected = quick(policy, Walk(), threat).measures["Return"].attacked
    actual = quick(lambda x: {"output_0": x, "output_1": policy(x)}, Walk(), threat).measures["Return"].attacked
    assert actual == expected
    with pytest.raises(feint.InputError, match="output_key"):
        quick(lambda x: {"output_0": -policy(x), "output_1": policy(x)}, Walk(), threat)


def test_an_environment_that_does_not_repeat_is_noticed():
    class Unseeded(Dial):
        def observe(self):
            return np.random.rand(3).astype(np.float32)

    class Moody(Dial):
        def reward(self, action):
            return float(action[0]) + np.random.rand() * (abs(action[0] + 3.5) < 1e-3)

        def observe(self):
            return np.zeros(3, np.float32)

    with pytest.raises(feint.InputError, match="does not repeat"):
        quick(linear(WEIGHTS), Unseeded, feint.Linf(1))
    result = quick(linear(WEIGHTS), Moody, feint.Linf(1))
    assert result.counts["error"] == 3 and result.summary.doubts


def test_nan_under_attack_is_an_error_with_the_lowest_return():
    policy = Dressed(linear(WEIGHTS, 40.0), lambda z: z.where(z > 37, torch.nan))
    result = quick(policy, Dial, feint.Linf(2))
    assert result.counts["error"] == 3 and result.robust_accuracy == 0
    assert (returns(result)[:, 1] == returns(result).min()).all() and render(result)


def test_a_random_policy_replays(tmp_path):
    policy, state = Dressed(linear(WEIGHTS), lambda z: z + torch.randn_like(z)), torch.get_rng_state()
    result = quick(policy, Dial, feint.Linf(0.25), out=tmp_path)
    assert np.allclose(returns(result) @ [1, -1], 3.5, atol=1e-4) and torch.get_rng_state().equal(state)
    assert feint.check(tmp_path, policy, Dial).passed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threat": feint.Linf()}, "within a budget"),
        ({"threat": feint.L0(1)}, "Linf, L2 or L1"),
        ({"data": "gym:Nowhere-v0"}, "Check its id"),
        ({"data": "gym:FrozenLake-v1"}, "FlattenObservation"),
        ({"data": "absent.py:env"}, "no file"),
        ({"data": lambda: 3}, "gymnasium.Env"),
        ({"model": linear([WEIGHTS] * 2)}, "gives 2 values"),
        ({"model": homing()}, "fails on inputs"),
        ({"model": lambda x: x[:, :1] + next(CALLS)}, "keep no state"),
        ({"attack": DeepFool()}, "continuous"),
        ({"target": "left"}, "return that an episode must reach"),
        ({"bounds": (0, 1)}, "gives the bounds"),
    ],
)
def test_refusals(change, message):
    job = {"model": linear(WEIGHTS), "data": Dial, "threat": feint.Linf(0.1), "attack": FGSM()}
    with pytest.raises(feint.InputError, match=message):
        feint.attack(**job | change)


def test_a_stored_run_is_checked_compared_and_reported(tmp_path):
    (tmp_path / "world.py").write_text(
        "import gymnasium, torch\n"
        "def env(): return gymnasium.make('Pendulum-v1', max_episode_steps=5)\n"
        "def policy(): return torch.nn.Linear(3, 1)\n"
    )
    torch.save(linear(WEIGHTS).state_dict(), tmp_path / "weights.pt")
    job = [f"{tmp_path}/world.py:policy", f"{tmp_path}/world.py:env", [feint.Linf(0.1), feint.Linf(0.4)]]
    result = quick(*job, weights=tmp_path / "weights.pt", out=tmp_path / "run")
    assert np.array_equal(returns(quick(*job, weights=tmp_path / "weights.pt", out=tmp_path / "run")), returns(result))
    assert feint.check(tmp_path / "run", trust_code=True).passed and json.dumps(result.to_dict(), allow_nan=False)
    assert np.array_equal(np.load(tmp_path / "run/adversarial/seed-1.npy"), result.adversarial[1])
    assert "Return as the budget grows" in (tmp_path / "run/report.html").read_text()
    (chart,) = charts([result])
    (bottom, low), (top, high) = chart.levels[0], chart.levels[-1]
    drawn = np.interp([mark.y for mark in chart.series[0].marks], [top, bottom], [float(high), float(low)])
    assert np.allclose(drawn, returns(result).mean(0)) and chart.intervals
    (stored,) = (
        path
        for path in (tmp_path / "run").rglob("00000.npz")
        if "values" in np.load(path) and "example" in str(path.parent)
    )
    arrays = dict(np.load(stored))
    np.savez(stored, **arrays | {"values": arrays["values"] / 2})
    assert not feint.check(tmp_path / "run", trust_code=True).passed


def test_compare_pairs_the_returns(tmp_path):
    for name, scale in (("old", 1), ("new", 2)):
        quick(linear([scale * weight for weight in WEIGHTS]), Dial, feint.Linf(1), limit=8, out=tmp_path / name)
    comparison = feint.compare(tmp_path / "old", tmp_path / "new")
    assert comparison.worse and comparison.changes[1].lost == list(range(8)) and "Return, Linf 1" in str(comparison)
    assert comparison.changes[1].p_value == pytest.approx(2 / 2**8, rel=0.25)
    assert feint.compare(tmp_path / "new", tmp_path / "old").better
    assert feint.compare(tmp_path / "old", tmp_path / "old").changes[1].p_value == 1


def test_an_onnx_policy_gives_the_same_and_its_task_can_be_sent(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in (("x", 3), ("a", 1))]
    weights = numpy_helper.from_array(np.float32(WEIGHTS)[:, None], "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["a"])], "policy", ends[:1], ends[1:], [weights])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "net.onnx")
    assert np.allclose(returns(quick(tmp_path / "net.onnx", Dial, feint.Linf(0.25))) @ [1, -1], 3.5, atol=1e-4)
    task = Request(homing(), Walk, *[None] * 5, 2, 0, None).task([feint.Linf(1)], None, "quick", None)
    assert cloudpickle.loads(cloudpickle.dumps(task)).fingerprints() == task.fingerprints()


class RebuiltDial(Dial, gym.utils.EzPickle):
    def __init__(self):
        Dial.__init__(self)
        gym.utils.EzPickle.__init__(self)


class Delegate(gym.Env):
    """Holds an environment without being a `gym.Wrapper`."""

    observation_space, action_space = Dial.observation_space, Dial.action_space

    def __init__(self, inner):
        self.reset, self.step = inner.reset, inner.step


def make_changed_environment():
    env = RebuiltDial()
    env.cost = 3.0
    return env


def make_patched_environment():
    env = Dial(cost=3.0)
    original_step = env.step
    env.step = lambda action: original_step(action)
    return env


def make_environment_with_closure():
    inner = Dial()
    return gym.wrappers.TransformReward(inner, lambda reward: reward - 3 * (inner._np_random is not None))


@pytest.mark.parametrize(
    "make",
    [
        make_changed_environment,
        make_patched_environment,
        make_environment_with_closure,
        lambda: gym.wrappers.TimeLimit(make_changed_environment(), 10),
        lambda: Delegate(make_changed_environment()),
    ],
)
def test_an_environment_is_copied_with_changes_made_after_construction(make):
    env = make()
    result = feint.attack(linear(WEIGHTS, 10.0), env, feint.Linf(0.1), FGSM(), limit=2)
    unchanged = feint.attack(linear(WEIGHTS, 10.0), Dial, feint.Linf(0.1), FGSM(), limit=2)
    assert np.allclose(returns(result), returns(unchanged) - STEPS * 3.0, rtol=0, atol=1e-9)
    assert env.unwrapped._np_random is None


def test_an_environment_that_cannot_be_copied_is_refused():
    env = RebuiltDial()
    env.simulator = threading.Lock()
    with pytest.raises(feint.InputError, match="Give a function"):
        load_environment(env)


class DoubledReward(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest


def set_attribute(env, target, name, value):
    setattr(target, name, value)
    return env


def step_once(env):
    env.reset(seed=5)
    env.step(0)
    return env


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda env: env, 475),
        (step_once, 475),
        (lambda env: gym.make("CartPole-v1", render_mode="rgb_array"), 475),
        (gym.wrappers.RecordEpisodeStatistics, 475),
        (lambda env: gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2)), 475),
        (DoubledReward, None),
        (lambda env: gym.wrappers.MaxAndSkipObservation(env, 2), None),
        (lambda env: gym.wrappers.ClipReward(env, 0, 0.5), None),
        (lambda env: gym.make("CartPole-v1", sutton_barto_reward=True), None),
        (lambda env: set_attribute(env, env.unwrapped, "_sutton_barto_reward", True), None),
        (lambda env: set_attribute(env, env, "step", DoubledReward(env.env).step), None),
    ],
)
def test_the_registered_threshold_needs_the_registered_rewards(change, expected):
    assert load_environment(change(gym.make("CartPole-v1"))).threshold == expected


def test_a_value_that_is_as_wide_as_the_action_needs_an_output_key():
    actor_critic = Dressed(linear(WEIGHTS, 10.0), lambda action: (0 * action + 1, action))
    with pytest.raises(feint.InputError, match="output_key"):
        feint.attack(actor_critic, Dial, feint.Linf(0.25), FGSM(), limit=2)
    result = feint.attack(feint.Model(actor_critic, output_key=1), Dial, feint.Linf(0.25), FGSM(), limit=2)
    assert np.allclose(returns(result) @ [1, -1], STEPS * 0.25 * 3.5, atol=1e-4)


def test_entry_point_may_name_a_sibling_module_of_the_script(tmp_path):
    (tmp_path / "sibling_cartpole.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Env\n")
    (tmp_path / "factory.py").write_text(
        "import gymnasium as gym\n"
        "def make():\n"
        "    return gym.make(gym.envs.registration.EnvSpec('Own-v0', 'sibling_cartpole:Env', max_episode_steps=5))\n"
    )
    environment = load_environment(f"{tmp_path / 'factory.py'}:make")
    assert environment.make().reset(seed=0)[0].shape == environment.shape == (4,)
