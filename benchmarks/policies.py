"""Return against budget on CartPole and Pendulum, beside a step-by-step loop with torchattacks.

python benchmarks/policies.py [MATERIAL]

It reads no material: each policy is a small network, trained here to imitate a classic controller.
"""

import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import torch
import torchattacks
from torch import Tensor, nn

import feint
from feint.attacks import FGSM, PGD

EPISODES, CURVE_EPISODES, STEPS, PGD_STEPS = 20, 8, 100, 5
SPAN = 32
"""The peer takes inputs in [0, 1], so observations are mapped there from a range of this width."""


def balance(count: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, 4) * torch.tensor([1, 1, 0.1, 1])
    force = x @ torch.tensor([0.1, 0.3, 2, 0.6])
    return x, torch.stack([-force, force], 1)


def swing_up(count: int) -> tuple[Tensor, Tensor]:
    angle, speed = (2 * torch.rand(count) - 1) * torch.pi, 3 * torch.randn(count)
    energy = speed**2 / 2 + 15 * (angle.cos() - 1)
    torque = torch.where(angle.cos() > 0.85, -10 * angle - 2 * speed, -energy * speed)
    return torch.stack([angle.cos(), angle.sin(), speed], 1), torque.clamp(-2.5, 2.5)[:, None]


def imitate(teacher: Callable[[int], tuple[Tensor, Tensor]], steps: int) -> nn.Module:
    torch.manual_seed(0)
    x, y = teacher(1)
    net = nn.Sequential(nn.Linear(x.shape[1], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, y.shape[1]))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        x, y = teacher(128)
        optimiser.zero_grad()
        (net(x) - y).square().mean().backward()
        optimiser.step()
    return net.eval()


class Classifier(nn.Module):
    """A policy as the peer needs it. The two classes of a torque are its signs."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        output = self.net((x - 0.5) * SPAN)
        return output if output.shape[1] > 1 else torch.cat([output, -output], 1)


@torch.no_grad()
def loop(net: nn.Module, env: gym.Env, attack: torchattacks.attack.Attack | None) -> float:
    """The mean return, one observation at a time."""
    total, (low, high) = 0.0, map(torch.from_numpy, (env.observation_space.low, env.observation_space.high))
    for seed in range(EPISODES):
        observation, done = env.reset(seed=seed)[0], [False]
        while not any(done):
            x = torch.from_numpy(observation)[None]
            if attack is not None:
                x = x / SPAN + 0.5
                label = attack.model(x).argmax(1)
                with torch.enable_grad():
                    x = ((attack(x, label) - 0.5) * SPAN).clamp(low, high)
            output = net(x)[0]
            observation, reward, *done, _ = env.step(int(output.argmax()) if len(output) > 1 else output.numpy())
            total += float(reward)
    return total / EPISODES


def timed(job: Callable[[], float]) -> str:
    start = time.process_time()
    return f"{job():.0f} ({time.process_time() - start:.2f} s)"


def speed(name: str, net: nn.Module, eps: float) -> str:
    make = partial(gym.make, name, max_episode_steps=STEPS)
    threat, wrapped = feint.Linf(eps), Classifier(net).eval()

    def peer(attack: torchattacks.attack.Attack) -> float:
        loop(net, make(), None)  # both sides measure the clean return too
        return loop(net, make(), attack)

    def ours(job: Callable[..., feint.Result], *attack: object) -> float:
        return job(net, make, threat, *attack, limit=EPISODES, device="cpu").measures["Return"].attacked[0]

    jobs = [
        partial(peer, torchattacks.FGSM(wrapped, eps / SPAN)),
        partial(ours, feint.attack, FGSM()),
        partial(peer, torchattacks.PGD(wrapped, eps / SPAN, 2.5 * eps / SPAN / PGD_STEPS, PGD_STEPS)),
        partial(ours, feint.attack, PGD(steps=PGD_STEPS)),
    ]
    return " | ".join(["", name, f"{eps:g}", *map(timed, jobs), ""]).strip()


def curve(name: str, net: nn.Module, budgets: tuple[float, ...]) -> list[str]:
    make, options = partial(gym.make, name, max_episode_steps=STEPS), {"limit": CURVE_EPISODES, "device": "cpu"}
    found, rows = feint.evaluate(net, make, [feint.Linf(eps) for eps in budgets], **options).measures["Return"], []
    for eps, lowest, (low, high) in zip(budgets, found.attacked, found.intervals[1:], strict=True):
        single = feint.attack(net, make, feint.Linf(eps), FGSM(), **options)
        figures = f"{found.clean:.0f} | {single.measures['Return'].attacked[0]:.0f} | {lowest:.0f}"
        rows.append(f"| {name} | {eps:g} | {figures} | {low:.0f} to {high:.0f} |")
    return rows


def main() -> None:
    torch.set_num_threads(1)
    cases = [
        ("CartPole-v1", imitate(balance, 300), (0.05, 0.1, 0.2)),
        ("Pendulum-v1", imitate(swing_up, 1000), (0.1, 0.2)),
    ]
    print("| Environment | Linf | Clean | FGSM | evaluate | Its 95% interval |\n|---|---:|---:|---:|---:|---:|")
    for case in cases:
        print(*curve(*case), sep="\n")
    print("\n| Environment | Linf | torchattacks FGSM | feint FGSM | torchattacks PGD | feint PGD |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, net, _ in cases:
        print(speed(name, net, 0.1))


if __name__ == "__main__":
    main()
