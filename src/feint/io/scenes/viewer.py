"""A detector or a segmenter, called on its own terms."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.core.errors import InputError, brief
from feint.core.hardware import device_named
from feint.core.model import Cost, Model
from feint.core.outputs import get_declared_reading, select_output
from feint.core.threat import Bounds
from feint.io.card import card_of
from feint.io.models import Moments, load_model
from feint.io.models.weights import Weights
from feint.io.scenes.hubs import Hosted, load_hosted

_FIELDS = ("boxes", "labels", "scores")
_INTERFACE = (
    "A detector takes a list of images and gives a dict of boxes, labels and scores for each; a segmenter takes a "
    "batch and gives scores shaped (N, classes, height, width)."
)


@dataclass
class Viewer:
    """`model` holds the network, its bounds, mean and std. `learn` finds out the rest."""

    model: Model
    detects: bool = False
    classes: int = 0
    """How many a segmenter has."""
    _listed: bool = True
    _output: Literal["logits", "probabilities"] = "logits"

    @property
    def hosted(self) -> bool:
        return isinstance(self.model.net, Hosted)

    @property
    def notes(self) -> Sequence[str]:
        resizes = ["The model resizes and scales images as it was published to. The budget applies before that."]
        return [*card_of(self.model).notes, *resizes * self.hosted]

    @property
    def names(self) -> list[str] | None:
        """What the model calls its classes, by number, if it says."""
        names = getattr(self.model.net, "class_names", None)
        if isinstance(names, Mapping):
            names = [names.get(number, "") for number in range(max(names, default=-1) + 1)]
        return None if names is None else [str(name) for name in names]

    def describe_output(self) -> str:
        if self.detects:
            return "The model's output is read as boxes, labels and scores."
        return f"The model's output is read as the {self._output} of {self.classes} classes for each pixel."

    def detect(self, x: Tensor) -> Sequence[Mapping[str, Tensor]]:
        return self._ask(x)

    def segment(self, x: Tensor) -> Tensor:
        """Logits for each pixel of `x`, shaped (rows, classes, height, width)."""
        scores = self._select_scores(self._ask(x))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if scores.shape[2:] != x.shape[2:]:
            scores = functional.interpolate(scores, x.shape[2:], mode="bilinear")
        shares = self._output == "probabilities"
        if scores.shape[1] == 1:
            if shares and _leaves_unit_interval(scores):
                raise InputError(
                    "The model's single channel was read as a probability, and it leaves [0, 1] on one image. "
                    'Give feint.Model(net, output_key="logit").'
                )
            scores = torch.cat([1 - scores if shares else torch.zeros_like(scores), scores], 1)
        return (scores + 1e-30).log() if shares else scores

    def learn(self, x: Tensor) -> None:
        """Find how the model takes images like `x`, and what it gives. Call it while the model is borrowed."""
        errors = []
        for self._listed in (True, False):
            try:
                output = self._ask(x)
                self.detects = _is_detections(output, len(x))
                answer = torch.cat([one["scores"] for one in output]) if self.detects else self._select_scores(output)
                break
            except Exception as error:  # a model that is given the wrong form fails in any way
                errors.append(error)
        else:
            # If the list failed for being one, the model is a segmenter, and its other error is the telling one.
            failure = brief(errors["list" in str(errors[0])])
            cause = next((str(error) for error in errors if isinstance(error, _Unreadable)), failure)
            raise InputError(f"The model fails on an image shaped {tuple(x.shape[1:])} ({cause}).\n{_INTERFACE}")
        if not self.detects:
            within = bool(((answer >= 0) & (answer <= 1)).all())
            if answer.shape[1] == 1 and (reading := get_declared_reading(self.model.output_key)):
                within = reading == "probability"
            elif answer.shape[1] == 1 and within:
                within = not self._leaves_unit_interval_on_noise(x)
            whole = answer.shape[1] == 1 or bool(((answer.sum(1) - 1).abs() < 0.02).all())
            self.classes, self._output = max(answer.shape[1], 2), "probabilities" if within and whole else "logits"
        if not self.hosted:
            again = self._ask(x)
            again = torch.cat([one["scores"] for one in again]) if self.detects else self._select_scores(again)
            noise = 1e-3 * float(answer.nan_to_num(0, 0, 0).abs().max()) if answer.numel() else 0
            if again.shape != answer.shape or not torch.allclose(again, answer, 0, noise, equal_nan=True):
                raise InputError(
                    "The model gives another answer each time, and random detectors and segmenters are not "
                    "supported. Fix its draws, or average over them in its forward pass."
                )

    def _leaves_unit_interval_on_noise(self, x: Tensor) -> bool:
        """A logit leaves [0, 1] on inputs far from the data, and a probability never does."""
        low, high = self.model.bounds
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x) * (high - low)
        for probe in (noise.clamp(low, high), 100 * noise):
            with suppress(Exception):  # a model may refuse inputs that are unlike its data
                if _leaves_unit_interval(self._select_scores(self._ask(probe))):
                    return True
        return False

    def _select_scores(self, output: Any) -> Tensor:
        key = self.model.output_key
        return _dense(output if key is None else select_output(output, key))

    def _ask(self, x: Tensor) -> Any:
        model = self.model
        model.cost.forward += len(x)
        # A copy, since a model may work in place.
        x = model.normalise(x).to(model.dtype, copy=True)
        return model.net([image.clone() for image in x] if self._listed else x)


class _Unreadable(TypeError):
    """The model ran, and gave something else."""


def load_viewer(
    spec: Any, weights: Weights, bounds: Bounds | None, mean: Moments, std: Moments, device: str | torch.device | None
) -> Viewer:
    """With no `device`, a model that is loaded by name goes to CUDA where there is one."""
    if isinstance(spec, str) and spec.startswith("timm:"):
        raise InputError(f"The data has boxes or masks, and {spec} is a classifier. Give a detector or a segmenter.")
    if (hosted := load_hosted(spec, weights)) is None:
        model = load_model(spec, weights=weights, bounds=bounds, mean=mean, std=std, device=device)
        hosted = load_hosted(model.net, None)
    else:
        model = Model(hosted, bounds=bounds or (0, 1), mean=mean, std=std)
        device = device or ("cuda" if isinstance(spec, str) and torch.cuda.is_available() else None)
    if hosted is not None:
        if model.bounds != (0, 1) or model.mean is not None or model.std is not None:
            raise InputError("This model does its own scaling of pixels in [0, 1]. Leave out bounds, mean and std.")
        model.net = hosted
    model.cost = Cost()
    floats = [tensor for tensor in model.tensors() if tensor.is_floating_point()]
    home = floats[0].device if floats else torch.device("cpu")
    model.device = home if device is None else device_named(device)
    if isinstance(model.net, nn.Module) and model.device != home:
        model.net = (model.net if isinstance(spec, str) else copy.deepcopy(model.net)).to(model.device)
    model.dtype = max(floats, key=Tensor.numel).dtype if floats and hosted is None else torch.float32
    return Viewer(model)


def _is_detections(output: Any, images: int) -> bool:
    if not (isinstance(output, list | tuple) and output and all(isinstance(one, Mapping) for one in output)):
        return False
    fields = itertools.product(output, _FIELDS)
    if len(output) != images or not all(isinstance(one.get(name), Tensor) for one, name in fields):
        raise _Unreadable(f"it gives {len(output)} dicts of {', '.join(map(str, output[0]))}")
    return True


def _leaves_unit_interval(scores: Tensor) -> bool:
    """The tolerance covers the rounding of bilinear interpolation."""
    return bool(((scores - 0.5).abs().nan_to_num(0, 0) > 0.5 + 1e-5).any())


def _is_score_map(output: Any) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.ndim in (3, 4)


def _dense(output: Any) -> Tensor:
    if isinstance(output, Mapping) and (names := [name for name in ("out", "logits") if name in output]):
        return _dense(output[names[0]])
    if isinstance(output, tuple | list) and output:
        indices = [index for index, part in enumerate(output) if _is_score_map(part)]
        if len(indices) > 1:
            raise _Unreadable(f"its outputs {indices} could each be the scores: select one with output_key")
        return _dense(output[indices[0] if indices else 0])
    output = getattr(output, "logits", output)
    if _is_score_map(output):
        return output if output.ndim == 4 else output[:, None]
    shown = f"{output.dtype} shaped {tuple(output.shape)}" if isinstance(output, Tensor) else f"{output!r:.60}"
    raise _Unreadable(f"it gives {shown}")
