"""A classifier behind its defenses, as one module."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.layers import layer_named
from feint.core.limits import reserve_queries
from feint.core.model import Model
from feint.core.precision import widened
from feint.defenses.base import Defense, Detector, Seen
from feint.defenses.meetings import announced
from feint.defenses.scores import LastSquash, as_logits, with_rejection
from feint.io.layout import channels_to_end, looks_channels_last

_LISTENERS = ContextVar[tuple[list[Tensor], ...]]("listeners", default=())


class Defended(nn.Module):
    """`model` behind `defenses`, the first of which sees the input first. `feint.defend` makes one.

    It takes inputs within the model's bounds, and applies the model's mean and std itself. With a detector its
    output has one more column, the last, which is the largest exactly where the input is rejected.
    """

    def __init__(self, model: Model, defenses: Sequence[Defense]) -> None:
        super().__init__()
        self.model, self.defenses, self.net = copy.copy(model), nn.ModuleList(defenses), model.net
        self.training = getattr(model.net, "training", False)
        self._reading: Model | None = None
        if weights := model.tensors():
            self.defenses.to(weights[0].device)

    @property
    def reject_column(self) -> int | None:
        """The column with which it declines to answer, if it can."""
        return -1 if any(isinstance(defense, Detector) for defense in self.defenses) else self.model.reject

    @property
    def classifier(self) -> Classifier:
        """The whole stack as a defense in front of it would see it."""
        return Classifier(self, 0)

    def stages(self, channels_last: bool = False) -> list[tuple[Defense, Classifier]]:
        """Each defense, with what lies behind it."""
        defenses = cast(Iterable[Defense], self.defenses)
        return [(defense, Classifier(self, at, channels_last)) for at, defense in enumerate(defenses, 1)]

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise InputError(f"A defended model takes floating-point inputs, not {x.dtype}. Divide 8-bit ones by 255.")
        for defense, _ in self.stages():
            defense.require_fitted()
        low, high = self.model.bounds
        pixels, last = widened(x), looks_channels_last(x.shape[1:])
        pixels = pixels if (low, high) == (0, 1) else (pixels - low) / (high - low)
        alarms: list[Tensor] = []
        output = Classifier(self, 0, last).output(pixels.movedim(-1, 1) if last else pixels, alarms)
        return announced(self, x, with_rejection(output, alarms) if alarms else output)

    def call(self, x: Tensor, channels_last: bool) -> Tensor:
        """The undefended model's own output for inputs in [0, 1]."""
        low, high = self.model.bounds
        x = self.model.normalise(x if (low, high) == (0, 1) else x * (high - low) + low)
        weights = [tensor for tensor in self.model.tensors() if tensor.is_floating_point()]
        # A copy, since a model may work in place on what a detector has yet to read.
        x = x.to(max(weights, key=Tensor.numel).dtype if weights else x.dtype, copy=True)
        reserve_queries(len(x))
        return self.model.ask(channels_to_end(x) if channels_last else x).to(x.device)

    def logits(self, x: Tensor, channels_last: bool, alarms: list[Tensor] | None) -> Tensor:
        """As `call`, but class scores. The model's own wish to reject joins the `alarms`."""
        with LastSquash() as squash:
            output = self.call(x, channels_last)
        if (scores := squash.undo(output)) is None:
            scores = as_logits(output if output.ndim > 1 and output.shape[1:].numel() > 1 else self._pair(output, x))
        if self.model.reject is None:
            return scores
        if (self.model.reject + 1) % scores.shape[1]:
            raise InputError("This defense needs a model that rejects with its last column. Move that one last.")
        if alarms is not None:
            alarms.append(scores[:, -1] - scores[:, :-1].amax(1))
        return scores[:, :-1]

    def _pair(self, output: Tensor, x: Tensor) -> Tensor:
        """Two scores from one. Only a few experiments can tell a logit from a probability."""
        if self._reading is None:
            with torch.inference_mode(False):
                self._reading = self.model.bind(x.detach().clone())
        if self._reading.output == "labels":
            raise InputError("This defense needs the model's scores, and the model gives only labels.")
        return self._reading.as_scores(output)


@dataclass(frozen=True)
class Classifier:
    """All that lies behind one defense: the later defenses, the normalisation and the network.

    It takes inputs in [0, 1], gives logits or log-probabilities with one column for each class, and never rejects.
    """

    stack: Defended
    start: int
    channels_last: bool = False
    """Whether the network wants them so."""

    @property
    def net(self) -> Any:
        """The user's own module or function."""
        return self.stack.net

    def __call__(self, x: Tensor) -> Tensor:
        return self.output(x, None, scores=True)

    def see(self, x: Tensor, defense: Defense, alarms: list[Tensor] | None = None) -> Seen:
        """Put `x` through `defense` and this classifier. The alarms of later detectors go on `alarms`."""
        passed = self._given(x, defense)
        with self.watching(defense.layers) as activations:
            scores = self.output(passed, alarms, scores=True)
        return Seen(x, passed, scores, activations, self)

    @contextmanager
    def watching(self, layers: Sequence[str]) -> Iterator[list[Tensor]]:
        """While open, a list of these layers' outputs from the latest pass that reached them."""
        outputs = [torch.empty(0)] * len(layers)

        def keep(at: int, module: nn.Module, inputs: Any, output: Any) -> None:
            if not any(outputs is listener for listener in _LISTENERS.get()):
                return
            output = output[0] if isinstance(output, tuple | list) else output
            # The copy outlasts a next layer that works in place, and keeps a twin from folding that layer in.
            outputs[at] = output.to(torch.promote_types(output.dtype, torch.float32), copy=True)

        with _listening(*_LISTENERS.get(), outputs), ExitStack() as hooks:
            for at, layer in enumerate(layers):
                hooks.enter_context(layer_named(self.net, layer).register_forward_hook(partial(keep, at)))
            yield outputs

    def output(self, x: Tensor, alarms: list[Tensor] | None, *, scores: bool = False) -> Tensor:
        """Class `scores` if they are asked for or a defense needs them, and otherwise the model's own output."""
        stack = self.stack
        for defense, behind in stack.stages(self.channels_last)[self.start :]:
            if not (defense.writes("answer") or (isinstance(defense, Detector) and alarms is not None)):
                x = behind._given(x, defense)
                continue
            seen = behind.see(x, defense, alarms)
            with _listening():  # earlier defenses watch the pass that answers, and not those made beside it
                if isinstance(defense, Detector) and alarms is not None:
                    alarms.append(defense.alarm(seen))
                return defense.answer(seen)
        return stack.logits(x, self.channels_last, alarms) if scores else stack.call(x, self.channels_last)

    def _given(self, x: Tensor, defense: Defense) -> Tensor:
        """What `defense` hands on. It gets a copy, as it may work in place on what others have yet to read."""
        return defense.linked(x, defense.transform(x.clone(), self))


@contextmanager
def _listening(*listeners: list[Tensor]) -> Iterator[None]:
    token = _LISTENERS.set(listeners)
    try:
        yield
    finally:
        _LISTENERS.reset(token)
