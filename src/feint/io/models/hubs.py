"""Published image classifiers by name, with the resize, crop, mean and std of their configuration."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.io.card import Card, Framing, Published
from feint.io.extras import fetching, require
from feint.io.layout import Preceded
from feint.io.models import hf
from feint.io.models.weights import Weights, load_weights
from feint.io.paths import at_home


class Framed(nn.Module):
    """`net` behind its resize and crop, which keep gradients. Inputs of the right size pass untouched."""

    def __init__(self, net: nn.Module, framing: Framing) -> None:
        super().__init__()
        self.net, self.framing = net, framing

    def forward(self, x: Tensor) -> Any:
        return self.net(frame_batch(self.framing, x))


def frame_batch(framing: Framing, x: Tensor) -> Tensor:
    if x.ndim != 4 or x.shape[1] > 4:
        raise ValueError("it takes images with their channels first")
    if x.shape[-2:] == framing.size:
        return x
    size = framing.resized(*x.shape[-2:])
    if size[0] < framing.size[0] or size[1] < framing.size[1]:
        raise ValueError("it crops to {} by {} pixels, so pad smaller images".format(*framing.size))
    top, left = framing.corner(*size)
    mode = {"bilinear": "bilinear", "nearest": "nearest-exact"}.get(framing.interpolation, "bicubic")
    if size != x.shape[-2:]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        x = F.interpolate(wide, size, mode=mode, antialias=mode != "nearest-exact").to(x.dtype)
    return x[..., top : top + framing.size[0], left : left + framing.size[1]]


def load_timm(name: str, weights: Weights) -> Published:
    from feint.io.models.processors import make_timm_framing  # with Pillow

    timm, data = require("timm", "timm"), require("timm.data", "timm")
    with fetching(f"timm:{name}"):
        net = timm.create_model(name, pretrained=weights is None)
    if not net.num_classes:
        raise InputError(f"timm:{name} gives features, not classes. Choose weights with a classifier.")
    if weights is not None:
        load_weights(net, weights)
    config = data.resolve_model_data_config(net)
    names = net.pretrained_cfg.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(net)):
        names = data.ImageNetInfo(subset).label_descriptions()
    return _published(net, make_timm_framing(config), config["mean"], config["std"], names)


def load_torchvision(spec: str, weights: Weights) -> Published:
    """`spec` is an architecture, with an optional version of its weights: resnet50.IMAGENET1K_V1."""
    models = require("torchvision.models", "torchvision")
    name, _, version = spec.partition(".")
    if name not in models.list_models(models):
        raise InputError(f"torchvision has no image classifier {name!r}. Give a name such as resnet50.")
    with fetching(f"torchvision:{spec}"):
        releases = models.get_model_weights(name)
        release = releases[version.upper() or _find_release_name(releases, weights)]
        if weights is None:
            net = models.get_model(name, weights=release)
        else:
            net = models.get_model(name, weights=None, **_get_pretrained_options(name, release))
            load_weights(net, weights, ("aux1.", "aux2.") if name == "googlenet" else ())
    preset = release.transforms()
    framing = Framing((preset.crop_size[0],) * 2, preset.resize_size[0], preset.interpolation.value)
    return _published(net, framing, preset.mean, preset.std, release.meta["categories"])


def _find_release_name(releases: Any, weights: Weights) -> str:
    """The release that `weights` is a copy of, if any. Its URL ends with the start of the file's SHA-256 digest."""
    if weights is None or len(releases) == 1 or not at_home(weights).is_file():
        return "DEFAULT"
    with at_home(weights).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return next((release.name for release in releases if f"-{digest[:8]}" in release.url), "DEFAULT")


def _get_pretrained_options(name: str, release: Any) -> dict[str, Any]:
    """The arguments that torchvision's builders change when they are given `release` as weights."""
    if name in ("inception_v3", "googlenet"):
        return {"transform_input": True, "init_weights": False, "aux_logits": name == "inception_v3"}
    return {"image_size": release.meta["min_size"][0]} if name.startswith("vit_") else {}


def load_hf(name: str, weights: Weights) -> Published:
    from feint.io.models.processors import derive_preprocessing  # with Pillow

    net = hf.load_net(name, "AutoModelForImageClassification", "classify images", weights)
    processor = hf.load_processor(name, "AutoImageProcessor")
    with fetching(f"hf:{name}", "Check that it classifies images."):
        steps = derive_preprocessing(processor, getattr(net.config, "num_channels", 3), name)
    names = [net.config.id2label[number] for number in range(net.config.num_labels)]
    net = Preceded(_to_bgr, net) if steps.is_bgr else net
    return _published(net, steps.framing, steps.mean, steps.std, None if names[0] == "LABEL_0" else names)


def load_robustbench(name: str, weights: Weights) -> Published:
    from feint.io.models.robustbench import load_zoo_model

    return _published(*load_zoo_model(name, weights), [0.0], [1.0], None)


def _published(
    net: nn.Module, framing: Framing | None, mean: Sequence[float], std: Sequence[float], names: Sequence[str] | None
) -> Published:
    net = net if framing is None else Framed(net, framing)
    return Published(net.eval(), mean=mean, std=std, card=Card(framing, names))


def _to_bgr(x: Tensor) -> Tensor:
    return x.flip(1)


HUBS = {"timm": load_timm, "torchvision": load_torchvision, "hf": load_hf, "robustbench": load_robustbench}
