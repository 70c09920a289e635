"""Published detectors and segmenters, behind torchvision's interface and on pixels in [0, 1]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError
from feint.core.seeding import seeded
from feint.io.extras import fetching, require
from feint.io.models import hf
from feint.io.models.weights import Weights, load_weights
from feint.twin.unmasked import through


class Hosted(nn.Module):
    """A published model with its own preprocessing, which is known to keep gradients."""

    def __init__(self, net: Any, names: Sequence[str] | None, steps: Any = None) -> None:
        super().__init__()
        self.net, self.class_names, self.steps = net, names, steps
        self.training = net.training
        self.recipe = steps.to_json_string() if hasattr(steps, "to_json_string") else repr(steps)
        """The preprocessing as text, which counts towards the model's fingerprint."""

    def forward(self, images: Any) -> Any:
        return self.net(images if self.steps is None else self.steps(images))


class _Processed(Hosted):
    """A model of transformers. Its processor runs as it does on a file, and once more for the gradient."""

    def outputs(self, x: Tensor) -> Any:
        levels = x.float() * 255
        whole = levels.detach().round()
        # On 8-bit images the processor rounds after it resizes, which the search should see too.
        stored = whole.byte() if (levels.detach() - whole).abs().max() < 1e-3 else levels.detach()
        inputs = dict(self._process(stored.cpu()).to(x.device))
        if x.requires_grad:
            inputs["pixel_values"] = through(inputs["pixel_values"], self._process(levels)["pixel_values"])
        return self.net(**inputs | {"pixel_values": inputs["pixel_values"].to(self.net.dtype)})

    def _process(self, images: Tensor) -> Any:
        return self.steps(list(images), return_tensors="pt", input_data_format="channels_first")


class _Detector(_Processed):
    def forward(self, images: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        outputs, sizes = self.outputs(torch.stack(list(images))), [tuple(image.shape[1:]) for image in images]
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        found = self.steps.post_process_object_detection(outputs, threshold=-1, target_sizes=sizes)
        # In DETR's family each query is one detection, of its likeliest class other than "no object".
        if outputs.logits.shape[2] == self.net.config.num_labels + 1:
            for one, logits in zip(found, outputs.logits[..., :-1], strict=True):
                if one["labels"].shape == logits.shape[:1]:
                    one["class_logits"] = logits
        return found


class _Segmenter(_Processed):
    def forward(self, images: Tensor) -> Tensor:
        return functional.interpolate(self.outputs(images).logits, images.shape[2:], mode="bilinear")


def load_hosted(spec: Any, weights: Weights) -> Hosted | None:
    """`hf:NAME`, `torchvision:NAME`, or a model or pipeline of transformers. None for any other model."""
    if (name := hf.name_of(spec)) is not None:
        architecture = hf.architecture(spec)
        detects = _detects(architecture, spec)
        auto = "AutoModelForObjectDetection" if detects else "AutoModelForSemanticSegmentation"
        net = hf.load_net(name, auto, "detect objects" if detects else "segment images", weights)
        return _processed(net, hf.load_processor(name, "AutoImageProcessor"))
    if isinstance(spec, str) and spec.startswith("torchvision:"):
        return _torchvision(spec.removeprefix("torchvision:"), weights)
    if not type(spec).__module__.startswith("transformers."):
        return None
    if weights is not None:
        raise InputError("A model of transformers holds its own weights. Leave out weights, or give hf:NAME.")
    if hasattr(spec, "image_processor"):
        return _processed(spec.model, spec.image_processor)
    if not spec.name_or_path:
        raise InputError("The model has no image processor. Save both in one folder, and give hf:FOLDER.")
    return _processed(spec, hf.load_processor(spec.name_or_path, "AutoImageProcessor"))


def _detects(architecture: str, name: str) -> bool:
    if not architecture.endswith(("ForObjectDetection", "ForSemanticSegmentation")):
        raise InputError(
            f"The data has boxes or masks, and {name} is a {architecture or 'model of no stated kind'}.\n"
            "Give a model for object detection or semantic segmentation, or wrap it in a file.py."
        )
    return architecture.endswith("ForObjectDetection")


def _processed(net: Any, processor: Any) -> Hosted:
    require("torchvision", "scenes")  # without it, processors work in NumPy and lose the gradient
    labels = net.config.id2label
    names = [labels.get(number, "") for number in range(max(labels) + 1)]
    kind = _Detector if _detects(type(net).__name__, "the model") else _Segmenter
    return kind(net, None if names[0] == "LABEL_0" else names, processor)


def _torchvision(spec: str, weights: Weights) -> Hosted:
    models = require("torchvision.models", "scenes")
    name, _, version = spec.partition(".")
    segments = name in models.list_models(models.segmentation)
    if not segments and name not in models.list_models(models.detection):
        raise InputError(
            f"The data has boxes or masks, and torchvision has no detector or segmenter {name!r}. "
            "Give a name such as fasterrcnn_resnet50_fpn or deeplabv3_resnet50."
        )
    with fetching(f"torchvision:{spec}"), seeded():
        release = models.get_model_weights(name)[version.upper() or "DEFAULT"]
        if weights is None:
            net = models.get_model(name, weights=release)
        else:
            bare = {"weights": None, "weights_backbone": None}
            try:
                net = load_weights(models.get_model(name, **bare), weights)
            except InputError:
                if not name.startswith(("fcn", "deeplab")):
                    raise
                # These are often saved with the extra head that they were trained with.
                net = load_weights(models.get_model(name, aux_loss=True, **bare), weights)
    return Hosted(net, release.meta["categories"], release.transforms() if segments else None)
