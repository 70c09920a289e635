"""The ways in which a search asks a recogniser."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.speech.goals import Hearing
from feint.core import hardware
from feint.core.errors import InputError, brief
from feint.core.model import Cost, Model
from feint.core.oracle import Oracle
from feint.core.sound import BOUNDS
from feint.io.speech.recogniser import Recogniser
from feint.twin.residual import damped_steps
from feint.twin.sequences import sequence_steps
from feint.twin.tape import Forward, Recording
from feint.twin.tuned import Tuned

_PROBE_SECONDS = 0.5
_SMALL_WEIGHTS = 1 << 20  # below this, casts cost more than low precision saves
_AGREEMENT = 0.8
_BRANCH_SHARE = 0.6  # of a smooth gradient; chosen on wav2vec2


class Ears:
    """Twins of a recogniser, each made on first use and kept only if it agrees with the model on part of `clip`."""

    def __init__(self, recogniser: Recogniser, clip: Tensor) -> None:
        self.recogniser, size = recogniser, int(_PROBE_SECONDS * recogniser.rate)
        start = max(0, min(int(clip.abs().argmax()) - size // 2, len(clip) - size))
        self._probe = clip[None, start : start + size].clone()
        self._twins: dict[bool, Forward] = {}
        self._reference: tuple[Tensor, Tensor] | None = None
        own = recogniser.extractor(self._probe[0].numpy(), sampling_rate=recogniser.rate, return_tensors="pt")
        ours = recogniser.normalise(self._probe)
        if own["input_values"].shape != ours.shape or not ours.allclose(own["input_values"], 1e-3, 1e-3):
            raise InputError(
                "The model's processor does more than scale the waveform, so gradients cannot pass through it. "
                "Choose a model that takes the waveform itself, such as wav2vec2."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_twins": {}, "_reference": None}

    def model(self, cost: Cost) -> Model:
        model = Model(self.recogniser.net, bounds=BOUNDS)
        model.device, model.cost = self.recogniser.net.device, cost
        return model

    def oracle(self, goal: Hearing, length: int, cost: Cost, smooth: bool) -> Oracle:
        """An oracle for one clip. Where a twin meets `goal`, the scores are the model's own, so a success is real."""
        if smooth not in self._twins:
            self._twins[smooth] = self._choose(smooth)
        twin, recogniser = self._twins[smooth], self.recogniser

        def forward(x: Tensor) -> Tensor:
            cost.add_completed(Cost(1))
            scores = twin(x).flatten(1)
            if goal.met(scores.detach()):
                cost.add_completed(Cost(1))
                return scores - scores.detach() + recogniser.scores(x[0]).flatten()
            return scores

        return Oracle(self.model(cost), forward, 1, recogniser.frames(length) * recogniser.net.config.vocab_size)

    def _choose(self, smooth: bool) -> Forward:
        hardware.keep_freed_memory()
        plain, net = self.recogniser.forward, self.recogniser.net
        try:
            recording = Recording(plain, self._probe.to(net.device))
            self._reference = self._reference or self._trial(plain)
        except Exception as error:
            raise InputError(f"The model gives no gradients ({brief(error)}). Give it unquantised.") from error
        if not self._reference[1].any():
            raise InputError("The model's gradient is zero, as after a rounding step. Give it without that step.")
        # Exact gradients are for budgets too small for a rough one, so they keep the model's precision too.
        low_precision = smooth and net.num_parameters() > _SMALL_WEIGHTS and hardware.has_bfloat16(net.device)
        for dtype in [torch.bfloat16] * low_precision + [torch.float32]:
            steps = sequence_steps(recording, dtype)
            if self._agrees(twin := Tuned(plain, recording, dtype, steps)):
                if smooth:
                    return Tuned(plain, recording, dtype, steps | damped_steps(recording, _BRANCH_SHARE))
                return twin
        return plain

    def _agrees(self, twin: Forward) -> bool:
        assert self._reference is not None
        try:
            pairs = zip(self._trial(twin), self._reference, strict=True)
        except Exception:  # the model itself works, so it is the twin that cannot follow it
            return False
        return all(functional.cosine_similarity(a.flatten(), b.flatten(), 0) > _AGREEMENT for a, b in pairs)

    def _trial(self, forward: Forward) -> tuple[Tensor, Tensor]:
        x = self._probe.to(self.recogniser.net.device, copy=True).requires_grad_()
        scores = forward(x)
        (gradient,) = torch.autograd.grad(scores.log_softmax(2).sum(), x)
        return scores.detach(), gradient
