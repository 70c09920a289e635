"""Moving the pixels until several classifiers agree."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint import io
from feint.core.errors import InputError
from feint.core.rows import choose, pull_back
from feint.defenses.base import Defense, Seen, bpda
from feint.defenses.settings import positive, whole
from feint.defenses.stack import Classifier, Defended


class Consensus(Defense):
    """Move the input by at most `eps` until an ensemble's predictions agree, and answer with the ensemble.

    After an entry to the NIPS 2017 competition. The ensemble is the defended model and `members`, which are
    models as `evaluate` takes them. With none, it is the model on the image and on two copies shifted by a pixel.
    Each of the `steps` follows the sign of the gradient of the members' total variation distance from their mean,
    and the point where it is least is kept. The answer is their mean log-probability there. The attack passes
    straight through the steps.
    """

    paper = "a NIPS 2017 entry"

    def __init__(self, *members: Any, eps: float = 4 / 255, steps: int = 4) -> None:
        super().__init__()
        self.eps, self.steps = positive(self, "eps", eps, 1), whole(self, "steps", steps, 1)
        self.members = nn.ModuleList(Defended(io.load_model(member), ()) for member in members)

    def transform(self, x: Tensor, model: Classifier) -> Tensor:
        return bpda(x, lambda x: self._agreed(x, model))

    def answer(self, seen: Seen) -> Tensor:
        return self._votes(seen.passed, seen.scores, seen.model).log_softmax(2).mean(0)

    def _agreed(self, x: Tensor, model: Classifier) -> Tensor:
        best, least = x.clone(), x.new_full((len(x),), torch.inf)
        for step in range(self.steps + 1):
            with torch.set_grad_enabled(step < self.steps):
                shares = self._votes(x.requires_grad_(), model(x), model).softmax(2)
                discord = (shares - shares.mean(0)).abs().sum((0, 2))
            best, least = choose(discord < least, x, best), least.fmin(discord)
            if step < self.steps:
                if not discord.requires_grad:
                    raise InputError("Consensus needs models with gradients. Give PyTorch modules.")
                gradient = pull_back(discord, x, torch.ones_like(discord))
                x = x.sub(gradient.nan_to_num().sign(), alpha=self.eps / self.steps).clamp_(0, 1)
        return best

    def _votes(self, x: Tensor, own: Tensor, model: Classifier) -> Tensor:
        """Every member's scores, shaped (members, rows, classes)."""
        if self.members:
            others = [Classifier(member, 0, model.channels_last)(x) for member in self.members]  # type: ignore[arg-type]
        elif x.ndim > 2:
            padded = functional.pad(x, (1, 1, 1, 1), "replicate")
            others = [model(padded[..., 2:, 2:]), model(padded[..., :-2, :-2])]
        else:
            raise InputError("Consensus needs other models, unless the inputs are images. Give it some.")
        if any(other.shape != own.shape for other in others):
            raise InputError(f"Every member of a Consensus must have the model's {own.shape[1]} classes.")
        return torch.stack([own, *others])
