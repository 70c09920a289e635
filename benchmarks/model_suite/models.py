"""The members of the suite, and how each is trained or loaded."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from material import Case
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import feint
from feint.io.models.checkpoint import load_checkpoint
from feint.twin.tape import tensors_in

from . import architectures as nets
from . import objectives
from .architectures import build_cnn, build_plain_network
from .objectives import Objective, compute_adversarial_loss

_STEPS, _BATCH_SIZE = 700, 128
_CIFAR_NORMALIZATION = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


@dataclass(frozen=True)
class Member:
    build: Callable[[], nn.Module]
    objective: Objective | None = None
    """None for a published checkpoint."""
    eps: float = 8 / 255
    dataset: str = "cifar10"
    sample_count: int = 500
    held_out: bool = False
    """Whether it was excluded from all tuning of the search."""


def _normalize_cifar(model: nn.Module) -> nn.Module:
    return nn.Sequential(nets.Normalize(*_CIFAR_NORMALIZATION), model)


def _build_small(activation: nets.Activation) -> nn.Module:
    return _normalize_cifar(build_plain_network([(3, 16, 4, 2), (16, 32, 4, 2)], (1152, 100, 10), activation))


def _build_deep() -> nn.Module:
    convolutions = [(3, 8, 4, 2, 1), (8, 8, 3, 1, 1), (8, 8, 3, 1, 1), (8, 8, 4, 2, 1)]
    normalization = nets.Normalize((0.485, 0.456, 0.406), (0.225,))
    return nn.Sequential(normalization, build_plain_network(convolutions, (512, 100, 10)))


def _build_dverge() -> nn.Module:
    return _normalize_cifar(nets.ProbabilityEnsemble(nets.build_resnet20() for _ in range(3)))


_build_lenet = partial(build_plain_network, [(1, 32, 3, 1, 1), (32, 64, 3, 1, 1)], (3136, 200, 10), pool=True)
_build_mlp = partial(build_plain_network, [], (784, *[200] * 5, 10))
_build_cnn100 = partial(build_cnn, class_count=100)

MEMBERS = {
    "label_smoothing": Member(build_cnn, objectives.compute_smoothing_loss, 4 / 255),
    "logit_squeezing": Member(build_cnn, objectives.compute_squeezing_loss, 4 / 255),
    "cosine_head": Member(partial(build_cnn, head=nets.CosineHead), compute_adversarial_loss, sample_count=250),
    "feature_scattering": Member(build_cnn, objectives.compute_scattering_loss),
    "catastrophic_overfitting": Member(
        partial(build_cnn, channels=1), objectives.compute_overfitting_loss, 0.2, "fashion"
    ),
    "tiny_logits": Member(partial(build_cnn, head=nets.TinyLogitHead), compute_adversarial_loss, sample_count=250),
    "silu": Member(partial(build_cnn, nn.SiLU), compute_adversarial_loss, sample_count=250),
    "winners_take_all": Member(partial(build_cnn, nets.WinnersTakeAll), compute_adversarial_loss, sample_count=100),
    "cifar100": Member(_build_cnn100, compute_adversarial_loss, dataset="cifar100"),
    "dverge": Member(_build_dverge, sample_count=50),
    "lenet_adv": Member(_build_lenet, eps=0.35, dataset="mnist", sample_count=100),
    "eran_sigmoid": Member(partial(_build_small, nn.Sigmoid), eps=2 / 255, sample_count=250),
    "gelu_trades": Member(partial(build_cnn, nn.GELU), objectives.compute_trades_loss, held_out=True),
    "transformer": Member(nets.Transformer, compute_adversarial_loss, held_out=True),
    "distance_head": Member(partial(build_cnn, head=nets.DistanceHead), compute_adversarial_loss, held_out=True),
    "interpolation": Member(build_cnn, objectives.compute_interpolation_loss, held_out=True),
    "cifar100_smoothing": Member(
        _build_cnn100, partial(compute_adversarial_loss, smoothing=0.5), 4 / 255, "cifar100", held_out=True
    ),
    "oval_deep": Member(_build_deep, eps=4 / 255, sample_count=350, held_out=True),
    "eran_mlp": Member(_build_mlp, eps=0.05, dataset="mnist", sample_count=350, held_out=True),
}


CHECKPOINTS = {
    "dverge": "epoch_200.pth",
    "lenet_adv": "mnist_lenet5_advtrained.pt",
    "eran_sigmoid": "cifar_conv_small_sigmoid.pth",
    "oval_deep": "cifar_deep.pth",
    "eran_mlp": "mnist_6_200_nat.pth",
}


def load_published_weights(model: nn.Module, path: Path) -> None:
    """Load a checkpoint whose layers have other names than `model`'s, but the same order."""
    content = load_checkpoint(path)
    # Tensors of three values are the input normalization, which the architectures here hold as constants.
    tensors = [tensor for tensor in tensors_in(content.get("state_dict", content)) if tensor.shape != (3,)]
    model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))


def load_split(directory: Path, dataset: str, split: str, device: str) -> tuple[Tensor, Tensor]:
    """Return the inputs, in [0, 1], and the labels in `data/DATASET_SPLIT.npz`."""
    arrays = np.load(directory / "data" / f"{dataset}_{split}.npz")
    return torch.from_numpy(arrays["x"]).to(device) / 255, torch.from_numpy(arrays["y"]).to(device).long()


def train_model(
    model: nn.Module, objective: Objective, x: Tensor, y: Tensor, steps: int = _STEPS, lr: float = 5e-3
) -> None:
    """Train with AdamW and one cycle of the learning rate, on randomly flipped and shifted batches."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)
    model.train()
    for step in range(steps):
        indices = torch.randint(len(x), (_BATCH_SIZE,), device=x.device)
        batch = x[indices].roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
        objective(model, batch.flip(3) if step % 2 else batch, y[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.eval()


def load_case(directory: Path, name: str, device: str = "cpu", count: int | None = None) -> Case:
    """Return a member with the first of its test samples, after training it if it has no weights yet."""
    member, path = MEMBERS[name], directory / "weights" / f"{name}.safetensors"
    torch.manual_seed(0)
    model = member.build().to(device)
    if member.objective is None:
        load_published_weights(model, directory / "checkpoints" / CHECKPOINTS[name])
    elif not path.exists():
        trained = copy.deepcopy(model).to(memory_format=torch.channels_last)
        train_model(trained, member.objective, *load_split(directory, member.dataset, "train", device))
        path.parent.mkdir(exist_ok=True)
        save_file({key: tensor.contiguous() for key, tensor in trained.state_dict().items()}, path)
    if member.objective is not None:
        model.load_state_dict(load_file(path))
    x, y = load_split(directory, member.dataset, "test", device)
    count = count or member.sample_count
    return Case(name, model.eval(), x[:count], y[:count], feint.Linf(member.eps))
