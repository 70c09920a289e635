"""Finds the logits behind a softmax, a sigmoid, a rescaling, an argmax or a vote."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core.model import Model
from feint.core.precision import widened
from feint.twin.tape import EXITS, Call, Tape, tensors_in

_HANDOVERS = {
    *("as_tensor", "clone", "contiguous", "cpu", "double", "flatten", "float", "reshape", "squeeze", "to", "type"),
    *("unsqueeze", "view"),
}
_MONOTONE = {
    *("argmax", "bfloat16", "data", "detach", "ge", "gt", "half", "int", "log_softmax", "long", "max", "one_hot"),
    *("round", "sigmoid", "softmax", *EXITS, *_HANDOVERS),
}
_SHIFTS = {"add", "clamp", "clamp_min", "clip", "div", "exp", "floor", "log", "mul", "sub", "tanh", "true_divide"}
"""These keep the order of several scores, but may move the threshold of a single one."""
_VOTE_AGREEMENT = 0.7


@dataclass(frozen=True)
class Head:
    """Reads scores from the first arguments of a pass's calls of `func`."""

    func: Callable[..., Any]
    read: Callable[[list[Tensor], int], Tensor]
    """From those arguments, and the number of rows."""
    hidden_by: tuple[str, ...]


def find_head(model: Model, tape: Tape) -> Head | None:
    """Walk back from the output through calls that keep the order of the scores, if any of them hide some.

    `tape` is a pass of `model.raw`.
    """
    scores, passed, head, threshold = model.as_scores(tape.output), [], None, 0.0
    for call in _way_back(tape):
        name, logits = call.name.strip("_"), call.args[0]
        passed.append(name)
        if name in ("ge", "gt"):
            threshold = float(call.args[1])
        elif name == "sigmoid" and threshold:
            threshold = math.log(threshold / (1 - threshold)) if 0 < threshold < 1 else math.nan
        if name in _HANDOVERS or not logits.is_floating_point() or logits.numel() % len(scores):
            continue
        # Counted from the end, since the layers before it may vary with the input.
        place = -sum(other.key[1] is call.key[1] for other in tape.calls[tape.calls.index(call) :])
        read = _one_call(place, logits.numel() // len(scores), threshold)
        if _agrees(read([logits] * -place, len(scores)), scores, model):
            head = Head(call.key[1], read, tuple(name for name in reversed(passed) if name not in _HANDOVERS))
    return head


def find_votes(model: Model, tape: Tape) -> Head | None:
    """Where the output counts the winners of several passes, the mean of their probabilities stands in."""
    wanted = model.as_scores(tape.output).argmax(1)
    ballots = [call for call in tape.calls if call.name in ("argmax", "max") and call.args[0].ndim > 1]
    if not ballots or (width := ballots[-1].args[0].shape[-1]) < model.classes:
        return None
    func = ballots[-1].key[1]
    for by_sample in (False, True):
        read = _tally(width, by_sample)
        try:
            scores = read([call.args[0] for call in ballots if call.key[1] is func], len(wanted))
        except RuntimeError:  # the rows of those calls are not whole votes
            return None
        if (scores.argmax(1) == wanted).float().mean() >= _VOTE_AGREEMENT:
            return Head(func, read, ("vote",))
    return None


def _one_call(place: int, width: int, threshold: float) -> Callable[[list[Tensor], int], Tensor]:
    def read(arguments: list[Tensor], rows: int) -> Tensor:
        logits = widened(arguments[place]).reshape(rows, width)
        return logits if width > 1 else torch.cat([torch.full_like(logits, threshold), logits], 1)

    return read


def _tally(width: int, by_sample: bool) -> Callable[[list[Tensor], int], Tensor]:
    def read(arguments: list[Tensor], rows: int) -> Tensor:
        # The last argmax may be that of the counts themselves, which have no gradient and no fractions.
        passes = [z for z in arguments if z.shape[-1] == width and z.is_floating_point()]
        passes = passes[:-1] if len(passes) > 1 and _is_count(passes[-1]) else passes
        votes = torch.cat([widened(z).reshape(-1, width) for z in passes]).log_softmax(1)
        return (votes.view(rows, -1, width) if by_sample else votes.view(-1, rows, width).transpose(0, 1)).logsumexp(1)

    return read


def _is_count(z: Tensor) -> bool:
    return not z.requires_grad and bool((z >= 0).all() and (z == 0).any())


def _way_back(tape: Tape) -> Iterator[Call]:
    call = tape.maker(tape.output)
    while call is not None and call.name in _HANDOVERS and call.source is not None:
        call = call.source
    if call is None or call.name in _HANDOVERS:
        # The output was made outside PyTorch, perhaps from the one tensor of its shape that left it.
        exits = [call for call in tape.calls if call.name in EXITS]
        alike = [call.args[0] for call in exits if call.args[0].shape == exits[-1].args[0].shape]
        call = exits[-1] if exits and all(torch.equal(other, alike[0]) for other in alike) else None
    while call is not None and _keeps_order(call, tape):
        yield call
        call = call.source


def _keeps_order(call: Call, tape: Tape) -> bool:
    if not call.args or not isinstance(call.args[0], Tensor) or call.args[0].ndim == 0:
        return False
    if call.output is call.args[0] and call.name.endswith("_") and call.name not in EXITS:
        return False  # it overwrote what it read
    name, rows = call.name if call.name in EXITS else call.name.strip("_"), len(call.args[0])
    others = list(tensors_in((call.args[1:], call.kwargs)))
    if name in _MONOTONE:
        return name not in ("ge", "gt", "max") or all(other.numel() == 1 for other in others)
    same_for_all_classes = all(
        other.numel() == 1 or (other.shape == (rows, 1) and _is_normaliser(tape.maker(other))) for other in others
    )
    return name.removeprefix("r") in _SHIFTS and same_for_all_classes and call.args[0].numel() > rows


def _is_normaliser(call: Call | None) -> bool:
    """Whether this is the maximum or the sum of a softmax that is written out."""
    return call is not None and call.name in ("amax", "logsumexp", "max", "sum")


def _agrees(logits: Tensor, scores: Tensor, model: Model) -> bool:
    """Whether the scores never put two classes in the other order."""
    if logits.isnan().any() or logits.shape[1] < model.classes:
        return False
    if model.output == "labels":
        return torch.equal(logits.argmax(1).clamp_max(model.classes), scores.argmax(1))
    if logits.shape != scores.shape:
        return False
    return not (scores.gather(1, logits.argsort(dim=1, stable=True)).diff() < -1e-6 * scores.abs().amax(1, True)).any()
