"""Smoother gradients through a transformer, with its output left as it is.

Its exact gradient swings from one input to the next, mostly by way of the attention weights and of paths through many
layers, and so tells little about a step of useful size. These steps hold the attention weights fixed (Wei et al. 2022)
and favour the skip connections (Wu et al. 2020).
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from feint.twin.tape import Call, Key, Recording
from feint.twin.tuned import Step


def damped_steps(recording: Recording, share: float) -> dict[Key, Step]:
    """Stand-ins that pass `share` of the gradient into each residual branch that ends in a linear layer."""
    steps: dict[Key, Step] = {}
    for call in recording.calls:
        if call.name == "scaled_dot_product_attention" and len(call.args) > 2:
            steps[call.key] = _fixed_attention
        elif call.name == "linear" and (join := _join(call)) is not None and not any(map(recording.fixed, join.args)):
            steps[join.key] = _damped(join, int(join.args[1] is call.output), share)
    return steps


def _join(call: Call) -> Call | None:
    """The sum of two tensors that alone reads the output of `call`, past any dropout that is off."""
    if len(call.users) != 1:
        return None
    user = call.users[0]
    if user.name == "dropout" and user.output is call.output:
        return _join(user)
    return user if user.name == "add" and len(user.args) == 2 else None


def _damped(join: Call, branch: int, share: float) -> Step:
    add = join.key[1]

    def step(*terms: Any, **kwargs: Any) -> Tensor:
        if isinstance(terms[branch], Tensor) and terms[branch].requires_grad:
            terms[branch].register_hook(lambda gradient: gradient * share)
        return add(*terms, **kwargs)

    return step


def _fixed_attention(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return functional.scaled_dot_product_attention(query.detach(), key.detach(), *args, **kwargs)
