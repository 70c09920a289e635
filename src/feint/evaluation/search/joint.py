"""A step that fools a classifier and its detector together (Carlini and Wagner 2017; Bryniarski et al. 2021).

A weighted sum of the two losses needs a weight for each pair of units, and a minimum of them zig-zags. Here each
has its own gradient, and is measured as a distance to its boundary, so the units drop out.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.core.losses import Loss
from feint.core.rows import length, spread, unit
from feint.core.run import Run

_HALVINGS = 4
_CUSHION = 0.1
"""How far past the classifier's boundary to stay, as a share of how far the step could move it."""


def joint_gradient(run: Run, loss: Loss, advance: Callable[[Tensor], Tensor], heeding: Tensor) -> tuple[Tensor, Tensor]:
    """The scores at `run.state.x`, and the direction that does most against the detector and still fools the model.

    `loss` is for a model that cannot reject, in the units of its scores. `advance` is the point that a direction
    leads to. Rows that are not `heeding` ignore the detector.
    """
    x = run.state.x

    def halves(scores: Tensor, rows: Tensor) -> Tensor:
        goal, classes, slack = run.goal[rows].apart(scores)
        return torch.stack([loss(classes, goal).flatten(), slack], 1)

    scores, gradients = run.gradients(x, halves, 2)
    goal, classes, slack = run.goal.apart(scores)
    lead = loss(classes, goal).flatten().minimum(goal.gain(classes))
    fooling, hiding = gradients.unbind(1)
    lead, slack = lead / length(fooling), (slack / length(hiding)).nan_to_num_(torch.inf)
    fooling, hiding = unit(fooling), unit(hiding)

    def mixed(share: Tensor) -> Tensor:
        return fooling.lerp(hiding, spread(share, x))

    share = x.new_zeros(len(x))
    cushion = _CUSHION * _dot(advance(fooling.clone()) - x, fooling)
    for halving in range(1, _HALVINGS + 1):
        step = advance(mixed(more := share + 0.5**halving)) - x
        spare = lead + _dot(step, fooling) > cushion.maximum(slack + _dot(step, hiding))
        share = more.where(spare & heeding, share)
    return scores, mixed(share)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
