"""What each defense is worth, and which other attacks fail where one holds.

python benchmarks/defenses.py MATERIAL_FOLDER FASHION_MNIST_FOLDER CACHE_FOLDER [--only TEXT,TEXT] [--second] [--quick]

The cache keeps the classifiers, the fitted defenses and the finished rows, so that a run carries on where it stopped.
Empty it after a change to feint.
"""

import argparse
import json
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import material
import torch
from material import Case
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

import feint
from feint import attacks, defenses
from feint.core.fitting import Fit

FILTERS = ("bitdepth:4", "bitdepth:3", "jpeg:75", "jpeg:20", "median:2", "median:3", "mean", "gaussian")
SLOWER = ("nonlocalmeans", "consensus", "randomresizepad", "randomcrop", "inputdropout")
NETWORKS = (
    *("autoencoder:width=8", "guideddenoiser:width=8", "guideddenoiser:stages=2,width=8"),
    *("magnet:width=8", "activationdetector:width=8", "labelrestorer:width=8"),
)
STATISTICS = ("kerneldensity", "lid", "pca", "featuresqueezing")
OTHERS = {
    "Targeted APGD, 9 classes of 30 steps": attacks.APGD(30, loss="dlr", rivals=9),
    "PGD, 3 restarts of 40 steps": attacks.PGD(40, restarts=3),
    "Square, 1,000 queries": attacks.Square(1000),
    "HopSkipJump, 1,000 queries": attacks.HopSkipJump(1000),
}
TRAINED, HELD_OUT = 50_000, 4000


def pooled() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def strided() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Dropout(0.3), nn.Linear(100, 10)),
    )


@cache
def training_data(folder: Path) -> tuple[Tensor, Tensor]:
    return material.samples(strided(), folder / "train-images-idx3-ubyte.gz", 0, TRAINED + HELD_OUT)


@dataclass(frozen=True)
class Bench:
    """An undefended CNN that is trained here, and the defenses that are fitted for it."""

    name: str
    data: Path
    build: Callable[[], nn.Module]
    cache: Path
    taught: int
    """The samples from which a defense with a budget learns, in one pass."""

    def case(self, threat: feint.Linf | feint.L2) -> Case:
        torch.manual_seed(0)
        net, file = self.build().to(memory_format=torch.channels_last), self._file("classifier")
        if not file.exists():
            x, y = training_data(self.data)
            fit = Fit(net.parameters(), TRAINED, epochs=1, batch=64, rate=5e-3)
            fit.run(lambda step: nn.functional.cross_entropy(net(x[step.rows]), y[step.rows]), lambda *_: None)
            save_model(net.to(memory_format=torch.contiguous_format), str(file))
        load_model(net := self.build().eval(), file)
        return Case(self.name, net, *material.samples(net, self.data / "t10k-images-idx3-ubyte.gz", 0, 1000), threat)

    def defense(self, spec: str, case: Case) -> defenses.Defense:
        if (defense := defenses.parse(spec)).fitted:
            return defense
        if not self._file(spec).exists():
            x, y = training_data(self.data)
            count, epochs = (self.taught, 1) if defense.needs_threat else (TRAINED, 2)
            held_out = (x[TRAINED:], y[TRAINED:]) if isinstance(defense, defenses.Detector) else None
            defense.fit(case.model, (x[:count], y[:count]), case.threat, epochs=epochs, held_out=held_out)
            defense.save(self._file(spec))
        return defenses.load(self._file(spec))

    def _file(self, spec: str) -> Path:
        return self.cache / f"{self.name}-{self.build.__name__}-{spec.replace(':', '-')}.safetensors"


def plan(options: argparse.Namespace) -> Iterator[tuple[Case, Bench | None, dict[str, int]]]:
    """Each setting, with the number of samples for each stack in it."""
    if options.second:
        fashion = Bench("Fashion-MNIST", options.fashion_mnist, strided, options.cache, 30_000)
        specs = ("", "autoencoder", "guideddenoiser", "magnet", "activationdetector", *STATISTICS)
        yield fashion.case(feint.Linf(0.2)), fashion, dict.fromkeys(specs, 200)
        return
    cifar = replace(material.case(options.material, "cifar_marabou_plain", feint.Linf(8 / 255), 1000), name="CIFAR-10")
    stacks = {"bitdepth:5 median:2 jpeg:50": 1000, "jpeg:75 randomcrop": 400}
    yield cifar, None, dict.fromkeys(("", *FILTERS), 1000) | dict.fromkeys(SLOWER, 400) | stacks
    fashion = Bench("Fashion-MNIST", options.fashion_mnist, pooled, options.cache, 15_000)
    fewer = ("defensegan", "analysisbysynthesis", "kerneldensity featuresqueezing pca")
    counts = dict.fromkeys(("", *NETWORKS, *STATISTICS), 200) | dict.fromkeys(fewer, 100)
    yield fashion.case(feint.Linf(0.2)), fashion, counts
    mnist = Bench("MNIST", options.material / "mnist", strided, options.cache, 15_000)
    for threat in (feint.Linf(0.3), feint.L2(1.5)):
        yield mnist.case(threat), mnist, dict.fromkeys(("", "bitdepth:1", "analysisbysynthesis"), 100)


@torch.no_grad()
def seconds(model: nn.Module, x: Tensor) -> float:
    """The least processor time of a few passes."""
    return min(timeit.repeat(lambda: model(x), timer=time.process_time, repeat=7, number=1))


def measured(case: Case, stack: list[defenses.Defense]) -> dict[str, Any]:
    model, data = feint.defend(case.model, *stack), (case.x, case.y)
    ignoring = feint.attack(model, data, case.threat, attacks.PGD(40), surrogates=[case.model])
    result = feint.evaluate(model, data, case.threat)
    held, others = result.status == "unbroken", {}
    if stack and held.mean() > 0.02 and not any(defense.random for defense in stack):
        for name, attack in OTHERS.items():
            found = feint.attack(model, (case.x[held], case.y[held]), case.threat, attack)
            others[name] = int((found.status == "broken").sum())
    return {
        "accuracies": [result.clean_accuracy, ignoring.robust_accuracy, result.robust_accuracy],
        "cost": seconds(model, case.x[:100]) / seconds(case.model, case.x[:100]) if stack else 1,
        "unbroken": int(held.sum()),
        "others": others,
    }


def main(options: argparse.Namespace) -> None:
    options.cache.mkdir(parents=True, exist_ok=True)
    file, held = options.cache / "rows.json", []
    done = json.loads(file.read_text()) if file.exists() else {}
    print("| Data and budget | Defense | Samples | Clean | Attacker who ignores it | Under `evaluate` | Cost |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for case, bench, counts in plan(options):
        for specs, wanted in counts.items():
            count, shown = 3 if options.quick else wanted, ", ".join(f"`{spec}`" for spec in specs.split()) or "none"
            label = f"| {case.name}, {case.threat} | {shown}"
            if not any(text in label for text in options.only.split(",")):
                continue
            if (key := f"{label} {count} {options.second}") not in done:
                stack = [bench.defense(spec, case) if bench else defenses.parse(spec) for spec in specs.split()]
                done[key] = measured(replace(case, x=case.x[:count], y=case.y[:count]), stack)
                file.write_text(json.dumps(done, indent=1))
            row = done[key]
            accuracies = " | ".join(f"{share:.1%}" for share in row["accuracies"])
            print(f"{label} | {count:,} | {accuracies} | {row['cost']:,.1f} |", flush=True)
            if row["others"]:
                held.append(f"{label} | {row['unbroken']} | {' | '.join(map(str, row['others'].values()))} |")
    print(f"\n| Data and budget | Defense | Unbroken by `evaluate` | {' | '.join(OTHERS)} |")
    print(f"|---|---|{'---:|' * (1 + len(OTHERS))}", *held, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("material", "fashion_mnist", "cache"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--only", default="", help="the rows that contain any of these")
    parser.add_argument("--second", action="store_true", help="another classifier, and defenses of the default size")
    parser.add_argument("--quick", action="store_true", help="three samples a row, to see that it runs")
    main(parser.parse_args())
