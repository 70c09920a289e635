"""Chooses how to ask a model, by rule and never by the clock, so that a run repeats."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from feint.core import hardware
from feint.core.attack import Access
from feint.core.errors import InputError, brief
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.once import once
from feint.core.oracle import Oracle
from feint.core.run import Found
from feint.core.threat import Threat
from feint.twin.flops import estimate_flops
from feint.twin.probe import AGREEMENT, Probe, Trial
from feint.twin.recovery import alike, recover
from feint.twin.replay import Replayed
from feint.twin.singularities import may_be_singular
from feint.twin.soft import Softness
from feint.twin.tape import Forward, Recording, Tape
from feint.twin.tuned import Tuned, soft_steps
from feint.twin.unmasked import is_layer

_EOT_DRAWS = 8
_LIGHT_BATCH = 256
_COUPLING = 0.05  # of the scores' spread; dynamic quantisation stays below it
_PROBE_SAMPLES, _PROBE_ENTRIES = 8, 1 << 15
_SMALL_WEIGHTS = 10_000  # below this, casts cost more than low precision saves
_LAUNCH_ENTRIES = 1 << 23  # a GPU writes about this many numbers in the time that Python takes over one operation
_RANDOM = (
    "The model is random. The search averaged over its draws, and each accuracy is the share of right answers "
    "on fresh draws."
)


class Views:
    """Oracles for one model, from the most faithful to the fastest.

    `exact` is the user's own call. `plain` adds whatever recovers logits and gradients, `precise` is that
    tuned, and `fast` may also be in low precision. Build it while the model is `borrowed`. `tuning` is the
    choices of an earlier run, to be made again. `wary` views take the model's own output, and have no twins.
    """

    def __init__(
        self, model: Model, x: Tensor, threat: Threat, tuning: dict[str, Any] | None = None, *, wary: bool = False
    ) -> None:
        self.model, self.notes, self._wary, self._studied = model, list[str](), wary, (x, threat)
        self.access: Access = "labels" if model.output == "labels" else "scores"
        self.random, self.softness = False, Softness()
        self.exact = self.plain = Oracle.exact(model)
        self.tuning: dict[str, Any] = dict(tuning or {})
        self._reference: Trial | None = None
        hardware.keep_freed_memory()

        x = x.to(model.device, torch.promote_types(x.dtype, torch.float32))
        wanted = max(1, min(_PROBE_SAMPLES, _PROBE_ENTRIES // x[0].numel()))
        scores = self.exact.scores(x[:wanted])
        if not scores.amax(1).isfinite().all():
            scores = self.exact.scores(x)
        rows = scores.amax(1).isfinite().nonzero()[:wanted, 0].repeat_interleave(2)
        if len(rows) == 0:
            raise InputError(f"The model gives NaN or fails on all of the first {len(x)} samples. Check its weights.")
        if model.output != "labels":
            self.exact.tolerance = _resolution(scores[rows], model.dtype)
        most = None
        while True:
            try:
                return self._study(Probe(model, x[rows], Goal.against(scores[rows], model.reject), threat), most)
            except InputError:
                raise
            except Exception as error:
                # The model may lack the memory for the probe, or take only one sample at a time.
                if len(rows) == 1:
                    raise InputError(f"The model fails when it is studied ({brief(error)}).") from error
                rows = rows[: (most := len(rows) // 2)]

    @cached_property
    def precise(self) -> Oracle:
        return self._twin(torch.promote_types(self.model.dtype or torch.float32, torch.float32)) or self.plain

    @cached_property
    def fast(self) -> Oracle:
        return self.coarse or self.precise

    @cached_property
    def coarse(self) -> Oracle | None:
        """The twin in low precision, if the hardware has it and it agrees with the model."""
        return self._twin(torch.bfloat16) if self.tuning["bfloat16"] else None

    @cached_property
    def rough(self) -> Oracle:
        """The quickest gradients that point about the right way, for a search that judges nothing by their scores."""
        return (self.tuning["bfloat16"] and self._twin(torch.bfloat16, rough=True)) or self.precise

    @cached_property
    def flops(self) -> int:
        """The estimated floating-point operations in the forward pass of one sample."""
        return estimate_flops(self._recording)

    @property
    def light(self) -> bool:
        """Whether the model is so small that a twin speeds up only its gradients, and low precision little."""
        return self.model.device.type == "cpu" and self.tuning["batch"] >= _LIGHT_BATCH

    @property
    def scoring(self) -> Oracle:
        """The quickest way to scores at the model's own precision."""
        return self.precise if self._twin_scores_sooner else self.plain

    @property
    def labelling(self) -> Oracle:
        """The quickest way to the user's own labels: not averaged over draws, nor read from behind the output."""
        own = not self.random and self.plain.forward is self.model
        return self.precise if own and self._twin_scores_sooner else self.exact

    @cached_property
    def _twin_scores_sooner(self) -> bool:
        """On a light model, only where the twin has work to drop: a batch norm, or the indices of a pooling."""
        return not self.light or any(call.name in ("batch_norm", "max_pool2d") for call in self._recording.calls)

    @cached_property
    @once
    def wary(self) -> Views:
        """Views to fall back on, where these call a break what the model itself does not."""
        with self.model.borrowed():
            return Views(self.model, *self._studied, self.tuning, wary=True)

    @cached_property
    @once
    def gradients_agree(self) -> bool:
        """Whether the gradients predict what the scores do. On a random model that cannot be told."""
        if self._reference is None or self.random:
            return True
        return self._probe.agreement(self.plain.forward) > AGREEMENT

    def avoid_singularities(self, forward: Forward) -> Forward:
        """`forward` with finite gradients at the bounds, or itself if the model has no singularity there."""
        return self._probe.avoid_singularities(forward)

    def mislead(self, goal: Goal, x: Tensor) -> bool:
        """Whether these views call any of `x` a break that the model itself does not."""
        if len(x) == 0 or self.random:
            return False
        # Low precision errs beyond its tolerance now and then, so only full precision can tell.
        claimed = goal.gain(self.precise.scores(x)) > self.precise.tolerance
        return bool((claimed & ~goal.met(self.exact.scores(x))).any())

    def misled(self, goal: Goal, found: Found) -> bool:
        """Whether these views are to blame for a success among `found`, none of which passed the final check."""
        claimed = ((found.gain > 0) & found.gain.isfinite()).nonzero()[:, 0]
        return self.mislead(goal[claimed], found.x[claimed])

    def soften_for(self, threat: Threat, twin: Oracle | None = None) -> None:
        """Make a softness of 1 the distance that an attack under `threat` moves each activation's input."""
        twin = twin or self.fast
        if twin is self.plain:
            return
        probe = self._probe.under(threat)
        if trial := self._reference if probe is self._probe else probe.trial(twin.forward):
            self.softness.measuring = True
            for x in (probe.origin, probe.attacked(trial)):
                with self.model.borrowed():
                    replace(twin, draws=1).scores(x)
            self.softness.measuring = False

    def _study(self, probe: Probe, most: int | None) -> None:
        model = self.model
        tape = Tape(model.raw, probe.x)
        way, own_scores = recover(probe, tape, trust_heads=not self._wary), model.as_scores(tape.output)
        del tape
        scores = way.scores(probe)
        if way.trial is not None:
            self.access = "gradients"
        else:
            # A few distinct values, such as counts of votes, are as flat as labels.
            graded = len(scores.unique()) > max(2, min(scores.numel() // 8, 12))
            self.access = "scores" if way.head is not None or graded else "labels"
        tolerance = 0 if self.access == "labels" else _resolution(scores, model.dtype)
        self.random = probe.is_random(way.forward, scores, tolerance) or (
            way.head is not None and probe.is_random(model, own_scores, self.exact.tolerance)
        )
        if not self.random and len(probe.x) > 1:
            self._refuse_coupled_rows(probe)
        self.notes = [*way.notes, *[_RANDOM] * self.random]

        self._probe, self._reference, self._recording = probe, way.trial, Recording(way.forward, probe.x[:2])
        self.unguarded_forward = way.forward
        """The forward pass of `plain`, before `avoid_singularities`. A twin wraps this one."""
        if way.trial is not None and may_be_singular(self._recording):
            probe.check_bounds(way.forward)
        self._soft = soft_steps(self._recording, self.softness)
        weights = sum(call.args[1].numel() for call in self._recording.calls if is_layer(call.key[1], call.args))
        self.tuning["bfloat16"] = (
            self.tuning.get("bfloat16", True) and weights > _SMALL_WEIGHTS and hardware.has_bfloat16(model.device)
        )
        batch = self.exact.batch = self.tuning.setdefault("batch", most or _batch(self._recording, probe.x))
        draws = _EOT_DRAWS if self.random else 1
        # A hook would see the filler rows, and nothing at all of a replayed pass.
        modules = model.net.modules() if isinstance(model.net, nn.Module) else ()
        self.exact.padded = probe.x.is_cuda and not any(module._forward_hooks for module in modules)
        forward = self.avoid_singularities(way.forward)
        self.plain = Oracle(model, forward, batch, scores.shape[1], tolerance, draws, self.exact.padded)

    def _refuse_coupled_rows(self, probe: Probe) -> None:
        first, second = probe.x[:1], probe.x[1:2]
        low, high = self.model.bounds
        partners = second, torch.where(second > second.median(), low, high).to(second)
        one, other = (self.exact.scores(torch.cat([first, partner]))[0] for partner in partners)
        change, spread = float((one - other).abs().nan_to_num(0).max()), float(one.max() - one.min())
        if change > max(_COUPLING * spread, self.exact.tolerance):
            raise InputError(
                "The model's answer for one sample depends on the others in its batch, so it has no one accuracy.\n"
                "Give batch norm running statistics, and normalise each sample by itself."
            )
        self.exact.tolerance = max(self.exact.tolerance, 2 * change)

    @once
    def _twin(self, dtype: torch.dtype, rough: bool = False) -> Oracle | None:
        """The tuned twin in `dtype`, if its rounding is small beside the effect of an attack."""
        probe, reference, plain = self._probe, self._reference, self.plain
        if reference is None or self._wary:
            return None
        twin = self.avoid_singularities(Tuned(self.unguarded_forward, self._recording, dtype, self._soft))
        answer = probe.trial(twin)
        if answer is None or alike(answer, reference) < (0.6 if rough else 0.9):
            return None
        error = answer.scores - reference.scores
        noise = float((error - error.mean(1, keepdim=True)).nan_to_num(torch.inf).square().mean().sqrt())
        if noise > plain.tolerance and not (rough and noise < torch.inf):
            with self.model.borrowed(), torch.no_grad():
                effect = probe.goal.gain(twin(probe.attacked(reference))) - probe.goal.gain(answer.scores)
            if not noise <= 0.1 * effect.abs().nanmedian():
                return None
        if plain.padded and not self.random:
            most = _LAUNCH_ENTRIES * len(self._recording.calls) // max(self._recording.entries, 1)
            twin = Replayed(twin, self.model, self.softness, most)
        return replace(plain, forward=twin, tolerance=max(plain.tolerance, 5 * noise))


def _resolution(scores: Tensor, dtype: torch.dtype | None) -> float:
    """How far rounding alone may move a margin between these scores."""
    step = max(32 * torch.finfo(torch.float32).eps, 2 * torch.finfo(dtype or torch.float32).eps)
    if scores.is_cuda:
        step = max(step, 2 * torch.finfo(torch.float16).eps)  # convolutions default to TF32, which is as coarse
    return step * float(scores.topk(2, 1).values.nan_to_num(0, 0, 0).abs().max())


def _batch(recording: Recording, x: Tensor) -> int:
    """A power of two whose activations fit a processor's cache, or a modest share of a GPU's memory."""
    memory = torch.cuda.get_device_properties(x.device).total_memory if x.is_cuda else 1 << 33
    room, least, most = (1 << 23, 8, 512) if x.is_cpu else (memory // 16, 32, 8192)
    # Where the operations cannot be seen, assume a mid-sized network.
    entries = recording.entries if len(recording.calls) > 3 else 32 * x[0].numel()
    return min(max(1 << max(room // max(entries, 1), 1).bit_length() - 1, least), most)
