"""Several networks as one."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from feint.core.model import as_output
from feint.core.precision import widened
from feint.training.copies import copied


class Committee(nn.Module):
    """Returns the logarithm of its members' mean probabilities, so an attack on it is one on them all.

    The members return logits, or else `probabilities`.
    """

    def __init__(self, members: Iterable[nn.Module], probabilities: bool = False) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.probabilities = probabilities

    def forward(self, x: Tensor) -> Tensor:
        # A member may work on its input in place.
        answers = [self._log_probabilities(as_output(member(x.clone())).reshape(len(x), -1)) for member in self.members]
        return (torch.stack(answers) - math.log(len(answers))).logsumexp(0)

    def _log_probabilities(self, scores: Tensor) -> Tensor:
        scores = widened(scores)
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        return scores.clamp_min(1e-30).log() if self.probabilities else scores.log_softmax(1)


def members_of(net: nn.Module) -> list[nn.Module]:
    """The members of a committee, or the one network."""
    return list(net.members) if isinstance(net, Committee) else [net]


def redrawn(net: nn.Module, seed: int, *, last_only: bool = False) -> nn.Module:
    """A copy at another random start, or with only its last layer at one.

    Shuffling each parameter's entries keeps the scale of whatever initialisation the user chose.
    """
    other, generator = copied(net), torch.Generator().manual_seed(seed)
    parameters = [parameter for parameter in other.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in [p for p in parameters if p.ndim > 1][-1:] if last_only else parameters:
            order = torch.randperm(parameter.numel(), generator=generator).to(parameter.device)
            parameter.copy_(parameter.flatten()[order].view(parameter.shape))
    return other
