"""`feint.evaluate` beside pyautoattack on a GPU: a published PreActResNet-18, a WideResNet-28-10 and a ViT.

python benchmarks/gpu.py MATERIAL SUITE [--only NAME ...] [--samples COUNT]

The last two are first trained adversarially, on the CIFAR-10 images in the model suite's directory.
"""

import argparse
import runpy
from dataclasses import replace
from pathlib import Path

import material
import torch
from autoattack import HEADER, SEEDS, autoattack, evaluate, line
from material import Case
from model_suite.models import load_split, train_model
from model_suite.objectives import EPS, compute_adversarial_loss
from torch import Tensor, nn

import feint

NAMES = ("cifar_preact_resnet18", "wrn_28_10_silu", "vit_tiny")


def load_case(options: argparse.Namespace, name: str) -> Case:
    case = material.case(options.material, NAMES[0], feint.Linf(EPS), options.samples)
    case = replace(case, model=case.model.to(options.device), x=case.x.to(options.device), y=case.y.to(options.device))
    if name == NAMES[0]:
        return case

    def compute_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return compute_adversarial_loss(model, x, y)

    torch.manual_seed(0)
    model = runpy.run_path(str(options.material / "cifar_models.py"))["ARCHITECTURES"][name]().to(options.device)
    data = load_split(options.suite, "cifar10", "train", options.device)
    train_model(model, compute_loss, *data, steps=options.steps, lr=1e-3)
    return replace(case, name=name, model=model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("material", type=Path)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    print(f"{options.device}, PyTorch {torch.__version__}\n\n{HEADER}")
    for name in options.only:
        case = load_case(options, name)
        runs = [evaluate(case, seed) for seed in SEEDS]
        line(name, case, autoattack(case), runs)


if __name__ == "__main__":
    main()
