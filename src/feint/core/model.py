"""The user's model, called on its own terms and left as it was found."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.cost import Cost as Cost
from feint.core.errors import InputError, brief
from feint.core.hardware import device_named
from feint.core.modes import differentiable, evaluating
from feint.core.outputs import (
    AmbiguousOutputError,
    LabelledOutputs,
    OutputKey,
    get_declared_reading,
    has_one_class_axis,
    infer_output_key,
    select_output,
)
from feint.core.outputs import as_output as as_output
from feint.core.precision import widened
from feint.core.seeding import seeded
from feint.core.threat import Bounds

Output = Literal["scores", "logit", "probability", "labels"]
_DETECTORS = (
    "For a detector, decode its head into a dict of boxes, labels and scores for each image, and give boxes as targets."
)
type Sampler = Callable[[], tuple[Tensor, np.ndarray | None]]


@dataclass(eq=False)
class Model:
    """A classifier: `net`, the `bounds` of its inputs, and the `mean` and `std` to normalise them with.

    Budgets are measured before normalisation. `net` is a module or any function of a batch. It may return
    logits, probabilities, one score for two classes, or labels; alone, or among other outputs.

    `output_key` is the index or name of the output that holds the scores, where several could. For a single score it
    can be `"logit"` or `"probability"`, or a path such as `"1.logit"`.

    `reject` is the answer with which it declines an input, if it can: a column of its scores (True or -1 for the
    last), or a label. A module can say so itself, in an attribute `reject_column`.
    """

    net: Callable[..., Any]
    bounds: Bounds = field(default=(0.0, 1.0), kw_only=True)
    mean: Sequence[float] | float | Tensor | None = field(default=None, kw_only=True)
    std: Sequence[float] | float | Tensor | None = field(default=None, kw_only=True)
    reject: int | None = field(default=None, kw_only=True)
    output_key: OutputKey | None = field(default=None, kw_only=True)

    is_preprocessing_known: bool = field(default=False, init=False, repr=False)
    """Whether feint trained it with these inputs, so that low accuracy is no sign of a wrong set-up."""

    # What `bind` finds out. It also turns `reject` into the number of a column.
    device: torch.device = field(default=torch.device("cpu"), init=False, repr=False)
    classes: int = field(default=0, init=False, repr=False)
    output: Output = field(default="scores", init=False, repr=False)
    random: bool = field(default=False, init=False, repr=False)
    """Whether it is known to be random. One that is not may yet turn out so."""
    cost: Cost = field(default_factory=Cost, init=False, repr=False)
    batch: int = field(default=256, init=False, repr=False)
    dtype: torch.dtype | None = field(default=None, init=False, repr=False)
    _numpy: bool = field(default=False, init=False, repr=False)
    _refusal: int | None = field(default=None, init=False, repr=False)
    _affine: tuple[Tensor, Tensor] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.net) and callable(getattr(self.net, "predict", None)):
            self.net, self._numpy = self.net.predict, True
        if not callable(self.net) or isinstance(self.net, type):
            raise InputError(f"A model must be a module or a function of a batch, not {self.net!r:.60}.")
        bounds = _numbers(self.bounds, "bounds").tolist()
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise InputError(f"Bounds must be a low and a higher value, such as (0, 1), not {self.bounds}.")
        if max(bounds[1] - bounds[0], *map(abs, bounds)) > torch.finfo(torch.float32).max:
            raise InputError(f"The range of bounds={self.bounds} overflows. Give the true range of the inputs.")
        self.bounds = (bounds[0], bounds[1])
        if self.output_key is None:
            # The class's default takes over. The fingerprints of stored runs cover a defended model's attributes.
            vars(self).pop("output_key", None)
        elif not isinstance(self.output_key, Integral | str):
            raise InputError(f"output_key is the index or name of an output, not {self.output_key!r:.60}.")
        if self.reject is None:
            self.reject = getattr(self.net, "reject_column", None)
        if isinstance(self.reject, bool):
            self.reject = -1 if self.reject else None
        if not isinstance(self.reject, Integral | None):
            raise InputError(f"reject is a column of the scores, such as -1, or a label, not {self.reject!r:.60}.")
        if self.mean is not None or self.std is not None:
            mean = _numbers(0 if self.mean is None else self.mean, "mean")
            std = _numbers(1 if self.std is None else self.std, "std")
            if (std <= 0).any():
                raise InputError(f"std must be above zero, not {self.std}.")
            self._affine = (mean, std)

    def tensors(self) -> list[Tensor]:
        """The parameters and buffers of a module. A function shows none."""
        net = self.net
        return list(itertools.chain(net.parameters(), net.buffers())) if isinstance(net, nn.Module) else []

    def bind(
        self, x: Tensor, classes: int = 0, device: str | torch.device | None = None, sample: Sampler | None = None
    ) -> Self:
        """A copy that is ready for inputs like `x`, or an error that says why the model cannot take them.

        `classes` is the number that the labels suggest. It matters only if the model gives no scores, or has several
        outputs. In that case `sample` is called for more inputs with their labels.
        """
        if any(map(nn.parameter.is_lazy, self.tensors())):
            raise InputError("The model has lazy layers with no weights yet. Call it once on a batch, or size them.")
        bound = copy.copy(self)
        bound.cost = Cost()
        if self.classes:
            bound.classes = 0
        weights = [tensor for tensor in self.tensors() if tensor.is_floating_point()]
        home = weights[0].device if weights else x.device
        bound.device = home if device is None else device_named(device)
        if weights and bound.device != home:
            assert isinstance(self.net, nn.Module)
            bound.net = copy.deepcopy(self.net).to(bound.device)
        bound.dtype = max(weights, key=Tensor.numel).dtype if weights else x.dtype
        if self._affine is not None:
            if any(len(part) not in (1, x.shape[1]) for part in self._affine):
                raise InputError(f"mean and std need 1 value, or {x.shape[1]}: one for each channel.")
            wide = torch.promote_types(x.dtype, torch.float32)
            mean, std = (p.to(bound.device, wide).view(-1, *(1,) * (x.ndim - 2)) for p in self._affine)
            bound._affine = (mean, std)
        with bound.borrowed(), torch.no_grad():
            try:
                bound._learn_output(x.to(bound.device), classes)
            except AmbiguousOutputError as error:
                key = infer_output_key(error.outputs, classes, partial(bound._compute_labelled_outputs, sample))
                if key is None:
                    raise
                bound.output_key = key
                bound._learn_output(x.to(bound.device), classes)
        if bound.reject is not None:
            bound._place_reject(int(bound.reject))
        return bound

    @contextmanager
    def borrowed(self, seed: int = 0) -> Iterator[None]:
        """Evaluation mode, gradients on, and seeded global generators; afterwards, all as it was."""
        with (
            seeded(seed=seed),
            evaluating(self.net),
            differentiable(self.net, self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def __call__(self, x: Tensor) -> Tensor:
        """Scores shaped (rows, classes), whose `argmax` is the model's prediction."""
        return self.as_scores(self.raw(x))

    def raw(self, x: Tensor) -> Tensor:
        """The model's own output for one batch."""
        self.cost.forward += len(x)
        # A copy, since a model may work in place.
        return self.ask(self.normalise(x).to(self.dtype, copy=self._affine is None)).to(self.device)

    def normalise(self, x: Tensor) -> Tensor:
        if self._affine is None:
            return x
        mean, std = self._affine
        if mean.ndim == 1:  # not bound, or bound to flat inputs
            wide = torch.promote_types(x.dtype, torch.float32)
            mean, std = (part.to(x.device, wide).view(-1, *(1,) * (x.ndim - 2)) for part in self._affine)
        return (x - mean) / std

    def ask(self, x: Tensor) -> Tensor:
        """The output of `net` for inputs that are normalised already."""
        output = self.net(x.detach().cpu().numpy() if self._numpy else x)
        # `bind` validates the key. After that, `net` may be replaced by a function with one output.
        return output if self.classes and isinstance(output, Tensor) else select_output(output, self.output_key)

    def as_scores(self, output: Tensor) -> Tensor:
        if self.output == "labels":
            # The column after the classes stands for every class that the data does not have.
            labels = output.reshape(-1).long()
            known = (labels >= 0) & (labels < self.classes)
            columns = labels.where(known, self.classes)
            if self.reject is not None and self._refusal is not None:
                columns = columns.masked_fill(labels == self._refusal, self.reject)
            scores = nn.functional.one_hot(columns, self.columns).float()
            return scores.masked_fill(output.reshape(-1, 1).isnan(), torch.nan)
        output = widened(output)
        if self.output == "scores":
            return output.reshape(-1, self.columns)
        score = output.reshape(-1)
        return torch.stack([1 - score if self.output == "probability" else torch.zeros_like(score), score], 1)

    @property
    def columns(self) -> int:
        """The width of the scores."""
        return max(self.classes + (self.output == "labels"), (self.reject or 0) + 1)

    def describe_output(self) -> str:
        """How the output of a bound model is read."""
        reading = {
            "scores": f"the scores of {self.classes} classes, of which the highest is the prediction",
            "logit": "one logit, which predicts class 1 above 0",
            "probability": "one probability, which predicts class 1 above 0.5",
            "labels": "class numbers",
        }[self.output]
        key = "" if self.output_key in (None, self.output) else f" {self.output_key}"
        return f"The model's output{key} is read as {reading}."

    def _compute_labelled_outputs(self, sample: Sampler | None) -> LabelledOutputs | None:
        x, labels = sample() if sample else (None, None)
        if x is not None and labels is not None:
            try:
                self.raw(x.to(self.device))
            except AmbiguousOutputError as error:
                return (error.outputs, labels) if all(len(v) == len(x) for v in error.outputs.values()) else None
            except Exception:  # the model may fail on some samples, which is for the job to report
                return None
        return None

    def _place_reject(self, answer: int) -> None:
        if self.output == "labels":
            self._refusal = answer if self._refusal is None else self._refusal
            self.reject = self.classes + 1
        elif self.classes < 3 or not -self.classes <= answer < self.classes:
            raise InputError(
                f"The model gives {self.classes} scores, so it cannot reject with column {answer}. "
                "It needs one for each class, and one more to reject with."
            )
        else:
            self.reject = answer % self.classes
            self.classes -= self.reject == self.classes - 1

    def _learn_output(self, x: Tensor, classes: int) -> None:
        output = self._first_output(x)
        rows = len(output) if output.ndim else 1
        if output.numel() == 0 or not has_one_class_axis(output):
            shape = tuple(output.shape)
            raise InputError(f"The model returns shape {shape}; a classifier returns (samples, classes).\n{_DETECTORS}")
        self.output, self.classes = "scores", output.numel() // rows
        if self.classes > 1:
            return
        if reading := get_declared_reading(self.output_key):
            self.output, self.classes = "logit" if reading == "logit" else "probability", 2
            return
        values = output.reshape(-1)
        values = values[values.isfinite()]
        if not output.is_floating_point() or (classes > 2 and bool((values == values.round()).all())):
            self.output, self.classes = "labels", max(classes, int(values.max()) + 1, 2)
            return
        # A logit leaves [0, 1] somewhere on the way out from the data, and a probability never does.
        low, high = self.bounds
        noise = torch.randn(64, *x.shape[1:]).to(x) * (high - low)
        far = noise * torch.logspace(-1, 3, len(noise)).to(x).view(-1, *(1,) * (x.ndim - 1))
        for probe in (noise.clamp(low, high), far):
            try:
                values = torch.cat([values, self.raw(probe).reshape(-1)])
            except Exception:  # a model may refuse inputs that are unlike its data
                break
        self.output, self.classes = "logit" if ((values < 0) | (values > 1)).any() else "probability", 2

    def _first_output(self, x: Tensor) -> Tensor:
        """The output for `x`, or for some of its rows: one bad sample must not pass for a bad model."""
        errors = []
        ways = [self._numpy] if self._numpy or isinstance(self.net, nn.Module) else [False, True]
        for self._numpy, rows in itertools.product(ways, [x, *x[:8].split(1)]):
            try:
                output = self.raw(rows)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            if len(rows) == 1 and output.ndim == 1:
                return output[None]
            if (output.ndim and len(output) == len(rows)) or output.numel() == len(rows) == 1:
                return output
            raise InputError(f"The model returns shape {tuple(output.shape)} for {len(rows)} samples.")
        message = f"The model fails on inputs shaped {tuple(x.shape[1:])} ({brief(errors[0])})."
        raise InputError(f"{message} Check that the data is what it was trained on.") from errors[0]


def _numbers(values: Any, name: str) -> Tensor:
    try:
        numbers = torch.as_tensor(values, dtype=torch.float64).detach().reshape(-1)
    except TypeError, ValueError:
        numbers = torch.tensor([torch.nan])
    if not numbers.isfinite().all():
        raise InputError(f"{name} must be finite numbers, not {values!r}.")
    return numbers
