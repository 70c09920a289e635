"""Transfer from ResNet-18 to ResNet-50 and ViT-B/16 beside torchattack, with ensembles and substitutes.

python benchmarks/transfer.py MATERIAL [--only PART ...] [--count N N] [--eps N ...] [--quick]

The times cover making the examples, with feint's set-up, and not scoring them.
"""

import argparse
import copy
import time
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import material
import numpy as np
import torch
import torchattack
from torch import Tensor, nn

import feint
from feint import demo, io
from feint.attacks import BSR, DIFGSM, MIFGSM, SINIFGSM, TIFGSM, Attack, ScheduledEnsemble, Transfer
from feint.attacks.transfer import Jitter, Recipe, Scale, Substitute
from feint.core.goal import Goal
from feint.core.oracle import Oracle
from feint.core.seeding import seeded
from feint.twin import Views

VICTIMS = {"ResNet-50": "timm:resnet50.a1_in1k", "ViT-B/16": "hf:google/vit-base-patch16-224"}
SHARED = [(MIFGSM(), {}), (DIFGSM(), {}), (TIFGSM(), {}), (SINIFGSM(5, copies=2), {"steps": 5, "m": 2})]
"""Each method at 10 gradients, with the peer's settings where they are not its defaults."""
RIVALS = {"DIFGSM": {"steps": 50}, "VMIFGSM": {"n": 4}, "BSR": {"num_scale": 5}}
"""The peer's, at 50 gradients."""
FEATURE_LEVEL = {"num_ens": 20, "feature_layer_cfg": "net.net.layer2.1"}
"""Its BFA, at 50 gradients too: two for each of the ensemble, and one for each of 10 steps."""
CIFAR = ("cifar_resnet2b", "cifar_marabou_plain", "cifar_cnn_a_mix", "cifar_kw_l2_36")
PIECES = {
    "No momentum": Recipe(momentum=0),
    "Momentum": MIFGSM(),
    "+ Resize": DIFGSM(),
    "+ Translate": TIFGSM(),
    "+ Scale, 2 copies": Recipe(5, transforms=[Scale()], copies=2),
    "+ Jitter": Recipe(transforms=[Jitter(0.2)]),
    "+ soft backward pass": Recipe(softness=0.3),
    "+ Translate, Noise, Jitter and soft: `Transfer(10)`": Transfer(10),
}
_BATCH = 8


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *names: str) -> None:
    print(f"\n{title}\n")
    line(*names)
    line("---", *["---:"] * (len(names) - 1))


@dataclass(frozen=True)
class Outcome:
    cells: list[str]
    """For each victim: how many images it gets right, or answers with the target, and the mean margin."""
    seconds: float


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.clock = options, time.process_time if options.busy else time.perf_counter
        self.many, self.few = options.count
        self.ours = cache(self._ours)

    @cached_property
    def case(self) -> material.Case:
        case = material.imagenet(self.options.material, feint.Linf(0), max(self.options.count))
        case.model.requires_grad_(False)
        # Each side's first call loads code and kernels, which is no part of its time.
        torchattack.MIFGSM(case.model, lambda x: x, steps=1)(case.x[:_BATCH], case.y[:_BATCH])
        feint.attack(case.model, (case.x[:_BATCH], case.y[:_BATCH]), feint.Linf(8 / 255), DIFGSM(1))
        return case

    @cached_property
    def victims(self) -> list[Oracle]:
        """In float32, on twins that give the same scores in half the time."""
        x, oracles = self.case.x[:1], []
        for name in VICTIMS.values():
            model = io.load_model(name, device="cpu").bind(x)
            with model.borrowed():
                oracles.append(Views(model, x, feint.Linf(8 / 255), {"bfloat16": False}).precise)
        return oracles

    def goal(self, count: int, targeted: bool = False) -> Goal:
        return Goal((self.case.y[:count] + 500) % 1000 if targeted else self.case.y[:count], targeted)

    def scored(self, examples: Tensor, targeted: bool = False, victims: slice = slice(None)) -> list[str]:
        gains = [self.goal(len(examples), targeted).gain(victim.scores(examples)) for victim in self.victims[victims]]
        return [f"{int(((g > 0) == targeted).sum())} ({float(g.mean() if targeted else -g.mean()):.1f})" for g in gains]

    def made(
        self, attack: Attack, eps: int, count: int, surrogates: list[object], target: Tensor | None = None
    ) -> Tensor:
        """The examples, for a victim that costs nothing: scoring is left out of both sides' times."""
        data, threat = (self.case.x[:count], self.case.y[:count]), feint.Linf(eps / 255)
        return feint.attack(_blank, data, threat, attack, surrogates=surrogates, target=target).adversarial

    def _ours(self, attack: Attack, eps: int, count: int, targeted: bool = False) -> Outcome:
        surrogate, target = feint.Model(self.case.model), self.goal(count, True).classes if targeted else None
        start = self.clock()
        examples = self.made(attack, eps, count, [surrogate], target)
        seconds = self.clock() - start
        return Outcome(self.scored(examples, targeted), seconds)

    def theirs(
        self, name: str, eps: int, count: int, settings: dict[str, Any], net: nn.Module | None = None
    ) -> Outcome:
        attack = getattr(torchattack, name)(net or self.case.model, lambda x: x, eps=eps / 255, **settings)
        size = 2 if name == "BSR" else _BATCH  # its copies go through the model together
        batches = zip(self.case.x[:count].split(size), self.case.y[:count].split(size), strict=True)
        with seeded():
            start = self.clock()
            examples = torch.cat([attack(x.clone(), y).detach() for x, y in batches])
            seconds = self.clock() - start
        return Outcome(self.scored(examples), seconds)

    def shared(self) -> None:
        names = [f"{victim}, {who}" for victim in VICTIMS for who in ("peer", "feint")]
        title = f"Images still right, of {self.many} (mean margin), beside torchattack at 10 gradients"
        heading(title, "Method", "Budget", *names, "Peer, s", "feint, s", "Ratio")
        line("Clean", "", *np.repeat(self.scored(self.case.x[: self.many]), 2), "", "", "")
        for eps in self.options.eps:
            for attack, settings in SHARED:
                theirs, ours = self.theirs(attack.name, eps, self.many, settings), self.ours(attack, eps, self.many)
                cells = [cell for pair in zip(theirs.cells, ours.cells, strict=True) for cell in pair]
                times = f"{theirs.seconds:.1f}", f"{ours.seconds:.1f}", f"{theirs.seconds / ours.seconds:.1f}"
                line(attack.name, f"{eps}/255", *cells, *times)

    def best(self) -> None:
        title = f"Images still right, of {self.few} (mean margin), at 50 gradients"
        heading(title, "Method", "Budget", *VICTIMS, "Seconds", "Ratio to the peer's BSR")
        line("Clean", "", *self.scored(self.case.x[: self.few]), "", "")
        for eps in self.options.eps:
            peers = {name: self.theirs(name, eps, self.few, settings) for name, settings in RIVALS.items()}
            if eps == min(self.options.eps):
                # It takes gradients at a layer, which fails unless something before that layer wants them.
                thawed = copy.deepcopy(self.case.model)
                next(thawed.parameters()).requires_grad_()
                peers["BFA"] = self.theirs("BFA", eps, self.few, FEATURE_LEVEL, thawed)
            for name, theirs in peers.items():
                line(f"torchattack's {name}", f"{eps}/255", *theirs.cells, f"{theirs.seconds:.1f}", "")
            for attack in (BSR(), Transfer()):
                ours = self.ours(attack, eps, self.few)
                ratio = peers["BSR"].seconds / ours.seconds
                line(f"`{attack.name}()`", f"{eps}/255", *ours.cells, f"{ours.seconds:.1f}", f"{ratio:.1f}")

    def targeted(self) -> None:
        heading(f"Targets reached, of {self.few} (mean lead of the target), by `Transfer()`", "Budget", *VICTIMS)
        for eps in self.options.eps:
            line(f"{eps}/255", *self.ours(Transfer(), eps, self.few, True).cells)

    def pieces(self) -> None:
        eps = min(self.options.eps)
        heading(f"Images still right, of {self.many} (mean margin), at {eps}/255 and 10 gradients", "Pieces", *VICTIMS)
        for name, attack in PIECES.items():
            line(name, *self.ours(attack, eps, self.many).cells)

    def resnets(self) -> None:
        eps, small, large = max(self.options.eps), feint.Model(self.case.model), VICTIMS["ResNet-50"]
        title = f"Images still right, of {self.few} (mean margin), after `Transfer(10)` at {eps}/255"
        heading(title, "Surrogates", "ViT-B/16")
        for name, team in {"ResNet-18": [small], "ResNet-50": [large], "Both": [small, large]}.items():
            line(name, *self.scored(self.made(Transfer(10), eps, self.few, team), victims=slice(1, 2)))

    def ensembles(self) -> None:
        threat = feint.Linf(8 / 255)
        cases = [material.case(self.options.material, name, threat, 6 * self.many) for name in CIFAR]
        title = f"Accuracy on {len(cases[0].x)} CIFAR-10 images at 8/255, from the other three models"
        heading(title, "Victim", "Method", "From each", "From all three")
        for case in cases[:2]:
            others = [other.model for other in cases if other is not case]
            for attack in (ScheduledEnsemble(), Transfer(20)):
                teams = [*([other] for other in others), others]
                results = [feint.attack(case.model, (case.x, case.y), threat, attack, surrogates=t) for t in teams]
                *each, together = (f"{result.robust_accuracy:.1%}" for result in results)
                line(case.name, attack.name, ", ".join(each), together)

    def substitute(self) -> None:
        (x, y), net = (part[: 10 * self.many] for part in demo.digits()), demo.plain_model()
        budgets = (0.1, 0.2)
        title = (
            f"Accuracy of the demo's plain model on {len(x)} digits, from its labels on 150 others and their offspring"
        )
        heading(title, "Attack", *(f"Linf {eps}" for eps in budgets))
        with seeded():
            noisy = [(x + eps * torch.randn_like(x).sign()).clamp(0, 1) for eps in budgets]
        line("Random signs", *(f"{material.correct(net, part, y).double().mean():.1%}" for part in noisy))
        for queries in (150,) if self.options.quick else (150, 1200, 4800):
            learned = Substitute(queries).fit(lambda x: net(x).argmax(1), demo.digits("train"))
            results = (feint.attack(net, (x, y), feint.Linf(eps), Transfer(), surrogates=[learned]) for eps in budgets)
            line(f"Substitute, {queries:,} queries", *(f"{result.robust_accuracy:.1%}" for result in results))


def _blank(x: Tensor) -> Tensor:
    return x.new_zeros(len(x), 1000)


def main() -> None:
    parts = ("shared", "best", "targeted", "pieces", "resnets", "ensembles", "substitute")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--count", type=int, nargs=2, default=[32, 14], help="images at 10 gradients, and at 50")
    parser.add_argument("--eps", type=int, nargs="+", default=[8, 16], help="budgets, in 255ths")
    parser.add_argument("--quick", action="store_true", help="one image and one budget")
    parser.add_argument("--busy", action="store_true", help="count processor time on one thread, for a busy machine")
    options = parser.parse_args()
    if options.quick:
        options.count, options.eps = [1, 1], [16]
    if options.busy:
        torch.set_num_threads(1)
    bench = Bench(options)
    for part in options.only:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
