"""The step of the attacks in L1."""

import torch
from torch import Tensor


def sparse_direction(gradient: Tensor, counts: Tensor | int) -> Tensor:
    """A step of L1 norm 1, shared equally among the steepest entries: `counts` of them, or so many in each row."""
    flat = gradient.flatten(1)
    most = counts if isinstance(counts, int) else int(counts.max())
    top = flat.abs().topk(most, dim=1).indices
    signs = flat.gather(1, top).sign_()
    if isinstance(counts, Tensor):
        signs *= torch.arange(most, device=flat.device) < counts[:, None]
    signs /= signs.abs().sum(1, keepdim=True).clamp_min_(1)
    return torch.zeros_like(flat).scatter_(1, top, signs).view_as(gradient)
