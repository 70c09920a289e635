"""Chooses the way through a model that gives the most telling scores and gradients."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from feint.twin.bridge import fit_bridge
from feint.twin.head import Head, find_head, find_votes
from feint.twin.probe import Probe, Trial
from feint.twin.tape import Forward, Tape
from feint.twin.tempering import Tempered
from feint.twin.unmasked import CLAMPS, STAIRS, Unmasked, is_layer

_AFFINE = {
    *("add", "clone", "contiguous", "div", "expand", "flatten", "float", "interpolate", "mul", "pad"),
    *("permute", "reshape", "sub", "to", "transpose", "unsqueeze", "view"),
}
_SATURATED = 1e-30
_BRIDGED = (
    "The steps before the model's first layer give no useful gradient. The search ran them as they are, and took "
    "the gradient from a linear fit to them (BPDA)."
)


@dataclass
class Way:
    forward: Forward
    trial: Trial | None
    """None if it has no gradient."""
    head: Head | None = None
    notes: list[str] = field(default_factory=list)

    def scores(self, probe: Probe) -> Tensor:
        with torch.no_grad():
            return self.forward(probe.x) if self.trial is None else self.trial.scores


def recover(probe: Probe, tape: Tape, *, trust_heads: bool) -> Way:
    """`tape` is a pass of the model's `raw` over the probe."""
    model = probe.model
    way = _with_gradients(probe, tape, find_head(model, tape) if trust_heads else None)
    if way.trial is None and trust_heads and (votes := find_votes(model, tape)):
        by_votes = _with_gradients(probe, tape, votes)
        way = by_votes if by_votes.trial else way
    if way.head is not None:
        way.notes.append(f"The search used the logits from before the model's {', '.join(way.head.hidden_by)}.")
    scores = way.scores(probe)
    if not ((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.02).all()) or model.output == "labels":
        return way
    forward = way.forward
    if (
        trust_heads
        and (scores < _SATURATED).any()
        and (tempered := Tempered(forward, model.classes, probe.x)).temperature > 1
    ):
        forward = tempered
        way.notes.append("The model's softmax saturates, so the search raised its temperature.")
    way.forward = lambda x: (forward(x) + 1e-37).log()
    way.trial = probe.trial(way.forward)
    return way


def alike(first: Trial, second: Trial) -> float:
    """The cosine between two trials' gradients."""
    return float(cosine_similarity(first.gradient.flatten(), second.gradient.flatten(), dim=0, eps=1e-30))


def _with_gradients(probe: Probe, tape: Tape, head: Head | None) -> Way:
    """Of the ways that have a gradient, the simplest that no other clearly beats. Some gradient is not enough."""
    model, unmasked = probe.model, Unmasked(probe.model, head)
    first = next((at for at, call in enumerate(tape.calls) if is_layer(call.key[1], call.args)), None)
    names = [call.name.strip("_") for call in tape.calls]
    stepped = ", ".join(sorted({name for name in names if name in STAIRS | CLAMPS})) or "where the model cuts them"
    way = Way(unmasked, probe.trial(unmasked), head, [f"The search passed gradients straight through {stepped}."])
    own = Way(model, probe.trial(model)) if head is None else None
    if own is not None and (way.trial is None or (own.trial and not _beats(probe, way, own, 0.95))):
        way = own
    elif way.trial is None or (head is not None and stepped.startswith("where")):
        way.notes = []
    # A sealed step brings a gradient of its own choosing.
    trusted = set(names[:first]) <= _AFFINE or "sealed" in names[:first]
    if first is not None and (way.trial is None or not trusted):
        bridged = replace(unmasked, bridge=fit_bridge(probe.x, tape.calls[first].args[0]))
        other = Way(bridged, probe.trial(bridged) if bridged.bridge else None, head, [_BRIDGED])
        if other.trial is not None and (way.trial is None or _beats(probe, other, way, 1.1)):
            return other
    return way


def _beats(probe: Probe, new: Way, old: Way, factor: float) -> bool:
    """Whether the gradients differ, and a short attack gains over `factor` times as much along those of `new`."""
    assert new.trial is not None and old.trial is not None
    if alike(new.trial, old.trial) > 0.999:
        return False
    start = probe.goal.gain(old.trial.scores)
    gains = probe.reach(new.forward, new.trial) - start, probe.reach(old.forward, old.trial) - start
    return bool(gains[0].nanmean() > factor * gains[1].nanmean())
