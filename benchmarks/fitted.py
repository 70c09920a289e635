"""Fitted attacks beside ART's, and what each of them must show. Every rate is on images that no fit has seen.

    python benchmarks/fitted.py MATERIAL [--only universal patch printed generators latent reprogram] [--quick]

It prints Markdown tables. Times are for fitting alone, with feint's study of the model included.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import material
import numpy as np
import torch
from material import Case
from torch import Tensor

import feint
from feint import attacks, demo, io
from feint.core.imaging import roughness, unprintability

TOASTER, BIRD = 859, 2
PLACES = 2
"""On how many random places a patch is scored, for each image."""

Row = list[Any]


class Bench:
    def __init__(self, folder: Path, quick: bool, models: list[str], clock: Callable[[], float]) -> None:
        self.folder, self.quick, self.models, self.clock = folder, quick, models, clock

    def universal(self) -> Iterator[Row]:
        yield ["Model", "Threat", "Method", "Answers changed", "Seconds"]
        for case, epochs, rounds in self._cases((10 / 255, 5, 3), (8 / 255, 10, 3)):
            fit, held = case.x.chunk(2)
            eps, clean = case.threat.eps, answers(case, held)

            def row(name: str, change: Tensor, seconds: str, case=case, held=held, clean=clean) -> Row:
                changed = answers(case, (held + change).clamp(0, 1)) != clean
                return [case.name, case.threat, name, share(changed), seconds]

            signs = torch.randint(2, held.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
            yield row("random signs", eps * signs, "")
            method = attacks.Universal(epochs=self._few(epochs))
            _, seconds = self._timed(method.fit, case.model, fit, case.threat)
            yield row(f"feint, {method.epochs} epochs", method.perturbation, seconds)
            # Its default, DeepFool, takes ten gradients a step, and longer than this whole benchmark on ImageNet.
            inner = [("fgsm", {"eps": eps / 2}), ("fgsm", {"eps": eps / 8}), ("deepfool", {"max_iter": 5})]
            for name, settings in inner[: 1 if case.name == "resnet18" else 3]:
                passes = 1 if name == "deepfool" else self._few(rounds)
                change, seconds = self._timed(art_universal, case, fit, name, settings, passes)
                step = f" at {settings['eps'] / eps:g} eps" if "eps" in settings else ""
                yield row(f"ART, {name}{step}, {passes} epochs", change, seconds)

    def patch(self) -> Iterator[Row]:
        yield ["Model", "Patch", "Method", "Target reached", "Seconds"]
        for case, side, epochs in self._cases((0, 64, 8), (0, 12, 10)):
            fit, held = case.x.chunk(2)
            target, epochs = TOASTER if case.name == "resnet18" else BIRD, self._few(epochs)

            def row(name: str, patch: Tensor, seconds: str, case=case, held=held, side=side, target=target) -> Row:
                return [case.name, f"{side}x{side}", name, share(answers(case, pasted(held, patch)) == target), seconds]

            yield row("grey", torch.full((3, side, side), 0.5), "")
            method = attacks.AdversarialPatch(epochs=epochs)
            _, seconds = self._timed(method.fit, case.model, fit, feint.Patch(side), target=target)
            yield row(f"feint, {epochs} epochs", method.patch, seconds)
            for rate in (0.1,) if case.name == "resnet18" else (0.03, 0.1):
                patch, seconds = self._timed(art_patch, case, fit, side, target, rate, epochs)
                yield row(f"ART, Adam at {rate}, {epochs} epochs", patch, seconds)

    def printed(self) -> Iterator[Row]:
        yield ["Threat", "Smoothness", "Printability", "Target reached", "Roughness", "Distance from the inks"]
        case = self._case("cifar_marabou_plain", feint.Linf())
        disc = (torch.arange(16) - 7.5).hypot(torch.arange(16)[:, None] - 7.5) <= 8
        data, posed = (case.x[case.y != BIRD], case.y[case.y != BIRD]), feint.Patch(disc, degrees=20, zoom=0.2)
        for threat, weight in ((feint.Patch(disc), 0), (posed, 0), (posed, 5), (feint.Physical(posed), 5)):
            method = attacks.AdversarialPatch(epochs=self._few(10), smoothness=weight, printability=weight)
            result = feint.attack(case.model, data, threat, method, target=BIRD)
            terms = (f"{float(term(result.fitted.patch, disc)):.2f}" for term in (roughness, unprintability))
            yield [threat, weight, weight, f"{result.success_rate:.1%}", *terms]

    def generators(self) -> Iterator[Row]:
        cases = self._case("mnist_cnn_a_adv", feint.Linf(0.4)), self._case("cifar_marabou_plain", feint.Linf(8 / 255))
        yield ["Accuracy", *(f"{case.name}, {case.threat}" for case in cases)]
        epochs = self._few(12)
        for name, method in (
            ("Universal", attacks.Universal(epochs=epochs)),
            ("UAN", attacks.UAN(epochs=epochs)),
            ("GAP, universal", attacks.GAP(epochs=epochs, universal=True)),
            ("GAP", attacks.GAP(epochs=epochs)),
            ("ATN", attacks.ATN(epochs=epochs)),
            ("AdvGAN", attacks.AdvGAN(epochs=epochs)),
        ):
            results = [feint.attack(case.model, (case.x, case.y), case.threat, method) for case in cases]
            yield [name, *(f"{result.robust_accuracy:.1%}" for result in results)]
        yield ["No attack", *(f"{result.clean_accuracy:.1%}" for result in results)]

    def latent(self) -> Iterator[Row]:
        yield [
            "Method",
            "Clean accuracy",
            "Under attack",
            "Broken by the decoder's copy alone",
            "Median L2 of the broken",
        ]
        case = material.case(self.folder, "mnist_cnn_a_adv", feint.L2(), 64 if self.quick else 4100)
        count = 8 if self.quick else 100
        data, others = (case.x[:count], case.y[:count]), case.x[count:]
        for kind in (attacks.Latent, attacks.Natural):
            result = feint.attack(case.model, data, case.threat, kind(epochs=self._few(6)), fit_data=others)
            shares = result.clean_accuracy, result.robust_accuracy, result.checks[0].doubts / result.samples
            median = np.median(result.rows.distance[result.status == "broken"])
            yield [kind.__name__, *(f"{figure:.0%}" for figure in shares), f"{median:.2f}"]

    def reprogram(self) -> Iterator[Row]:
        yield ["Model", "Task", "Canvas", "Accuracy", "With a grey frame", "By chance", "Seconds"]
        loaded = io.load_model("timm:resnet18.a1_in1k", device="cpu")
        # The bare network takes any size, where the named model would scale the canvas up to 224.
        model = feint.Model(loaded.net.net, mean=loaded.mean, std=loaded.std)
        count = 64 if self.quick else None
        train, test = ([part[:count] for part in demo.digits(split)] for split in ("train", "test"))
        method = attacks.Reprogram(size=64, epochs=self._few(4))
        outcome, seconds = self._timed(feint.reprogram, model, tuple(test), method, fit_data=tuple(train))
        figures = (f"{figure:.1%}" for figure in (outcome.accuracy, outcome.blank_accuracy, outcome.chance))
        yield ["resnet18", "digits", "64x64", *figures, seconds]

    def _cases(self, imagenet: tuple, cifar: tuple) -> Iterator[tuple]:
        """Each model's case with its own settings, of which the first is the budget."""
        if "resnet18" in self.models:
            yield material.imagenet(self.folder, feint.Linf(imagenet[0]), 4 if self.quick else 100), *imagenet[1:]
        if "cifar" in self.models:
            yield self._case("cifar_marabou_plain", feint.Linf(cifar[0])), *cifar[1:]

    def _case(self, name: str, threat: Any) -> Case:
        return material.case(self.folder, name, threat, 32 if self.quick else 1000)

    def _few(self, epochs: int) -> int:
        return 1 if self.quick else epochs

    def _timed(self, work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, str]:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        start = self.clock()
        return work(*arguments, **options), f"{self.clock() - start:.2f}"


def answers(case: Case, x: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([case.model(batch).argmax(1) for batch in x.split(16)])


def share(hits: Tensor) -> str:
    return f"{float(hits.float().mean()):.1%}"


def pasted(x: Tensor, patch: Tensor) -> Tensor:
    """The same places for every patch of one size."""
    copies, side = x.repeat(PLACES, 1, 1, 1), patch.shape[-1]
    corners = np.random.default_rng(0).integers(x.shape[-1] - side + 1, size=(len(copies), 2))
    for image, (top, left) in zip(copies, corners, strict=True):
        image[:, top : top + side, left : left + side] = patch
    return copies


def art_classifier(case: Case) -> Any:
    from art.estimators.classification import PyTorchClassifier

    # Frozen weights spare ART their gradients.
    net = case.model.eval().requires_grad_(False)
    classes = net(case.x[:1]).shape[1]
    loss = torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(net, loss, tuple(case.x.shape[1:]), classes, clip_values=(0, 1), device_type="cpu")


def art_universal(case: Case, x: Tensor, inner: str, settings: dict[str, Any], epochs: int) -> Tensor:
    from art.attacks.evasion import UniversalPerturbation

    settings = settings | ({"verbose": False} if inner == "deepfool" else {})
    attack = UniversalPerturbation(
        art_classifier(case), inner, settings, delta=0.01, max_iter=epochs, eps=case.threat.eps, verbose=False
    )
    attack.generate(x.numpy())
    return torch.from_numpy(attack.noise[0]).float()


def art_patch(case: Case, x: Tensor, side: int, target: int, rate: float, epochs: int) -> Tensor:
    from art.attacks.evasion import AdversarialPatchPyTorch

    scale = side / x.shape[-1]
    attack = AdversarialPatchPyTorch(
        art_classifier(case),
        rotation_max=0.0,
        scale_min=scale,
        scale_max=scale + 1e-6,
        learning_rate=rate,
        max_iter=epochs,
        batch_size=8 if len(x) <= 64 else 32,
        patch_shape=(3, side, side),
        patch_type="square",
        verbose=False,
    )
    return torch.from_numpy(attack.generate(x.numpy(), np.full(len(x), target))[0]).float()


def main() -> None:
    parts = ["universal", "patch", "printed", "generators", "latent", "reprogram"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("material", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=["resnet18", "cifar"], default=["resnet18", "cifar"])
    parser.add_argument("--quick", action="store_true", help="A few samples and one epoch, to see that it runs.")
    parser.add_argument("--cpu-time", action="store_true", help="Count processor time, on a busy machine.")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    bench = Bench(options.material, options.quick, options.models, clock)

    # Neither side's first row should pay for imports.
    import art.attacks.evasion  # noqa: F401
    import torchvision  # noqa: F401

    attacks.Universal(epochs=1).fit(demo.plain_model(), demo.digits(), feint.Linf(0.1), limit=8)
    for part in options.only:
        print(f"\n## {part.capitalize()}\n")
        for number, row in enumerate(getattr(bench, part)()):
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
            if number == 0:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
