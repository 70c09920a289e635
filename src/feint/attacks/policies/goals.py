"""What an attacker wants of one action."""

import torch
from torch import Tensor

from feint.attacks.gradient.aim import Aimed

_NEVER = -1e30


class Among(Aimed):
    """Make the policy take any of the actions in the mask `aim`."""

    def split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.clamp_min(_NEVER)  # a policy may rule an action out with minus infinity
        return scores.masked_fill(self.aim, _NEVER).amax(1), scores.masked_fill(~self.aim, _NEVER)

    def won(self, answers: Tensor) -> Tensor:
        return self.aim.gather(1, answers)


class Along(Aimed):
    """Move a continuous action, which the scores begin with, along `aim`. No distance is far enough."""

    def split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        progress = (scores[:, : self.aim.shape[1]] * self.aim).sum(1, keepdim=True)
        return torch.zeros_like(progress[:, 0]), progress

    def won(self, answers: Tensor) -> Tensor:
        return torch.zeros_like(answers, dtype=torch.bool)
