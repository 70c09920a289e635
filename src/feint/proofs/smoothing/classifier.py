"""The smoothed classifier as a module, to put into service."""

from numbers import Integral

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.model import Model
from feint.core.modes import evaluating
from feint.proofs.smoothing.ballot import varies
from feint.proofs.smoothing.trial import Smoothing

_ROWS = 256


class Smoothed(nn.Module):
    """The vote of `model` under Gaussian noise: the classifier that smoothing's certificates are about.

    It returns the logarithm of each class's share of the `draws`, and a last column that is highest where it abstains.
    This is PREDICT of Cohen et al. 2019: an answer is not the smoothed class with a chance of at most `alpha`.
    Gradients are those of the mean softmax (Salman et al. 2019), so that it can be attacked.

    A model that gives only labels needs the number of `classes`. Where most draws are rejected, it abstains.
    """

    reject_column = -1

    def __init__(
        self, model: nn.Module | Model, sigma: float, draws: int = 1000, alpha: float = 0.001, classes: int = 0
    ) -> None:
        super().__init__()
        if not isinstance(classes, int | Integral) or classes < 0:
            raise InputError(f"classes is how many classes the model has, such as 10, not {classes!r}.")
        self.smoothing, self._classes, self._random = Smoothing(sigma, draws, alpha), classes, False
        self._model = model if isinstance(model, Model) else Model(model)
        self.net = self._model.net

    def forward(self, x: Tensor) -> Tensor:
        from scipy.special import bdtr

        if not self._model.classes or self._model.device != x.device:
            self._bind(x.detach())
        model, draws = self._model, self.smoothing.draws
        # Certificates are about evaluation mode, and a graph for the weights alone would hold every draw.
        with evaluating(self.net), torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            counts, soft = self._votes(x)
        first, second = counts.topk(2).values.long().cpu().numpy().T
        unsure = torch.from_numpy(2 * bdtr(second, first + second, 0.5) > self.smoothing.alpha).to(x.device)
        # Beyond the classes is the column that unknown labels share.
        unsure |= (counts.argmax(1) >= model.classes) | (counts.argmax(1) == model.reject)
        soft = (soft / draws).clamp_min(torch.finfo(soft.dtype).tiny).log()
        shares = ((counts.clamp_min(0.5) / draws).log() + (soft - soft.detach()))[:, : model.classes]
        return torch.cat([shares, torch.where(unsure, 1, shares.amin(1).detach() - 1)[:, None]], 1)

    def _bind(self, x: Tensor) -> None:
        model = self._model.bind(x, self._classes)
        if model.output == "labels" and not self._classes:
            raise InputError("The model gives only labels, so Smoothed needs their number, such as classes=10.")
        with model.borrowed():
            self._model, self._random = model, model.random or varies(model, x, self.smoothing.sigma)

    def _votes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's count, and its summed probability."""
        counts = soft = torch.zeros(len(x), self._model.columns, device=x.device)
        most = 1 if self._random else max(1, _ROWS // len(x))
        for copies in map(len, torch.arange(self.smoothing.draws).split(most)):
            noisy = x + self.smoothing.sigma * torch.randn(copies, *x.shape, dtype=x.dtype, device=x.device)
            scores = self._model(noisy.flatten(0, 1)).unflatten(0, (copies, len(x)))
            counts = counts + nn.functional.one_hot(scores.argmax(2), scores.shape[2]).sum(0)
            soft = soft + scores.softmax(2).sum(0)
        return counts, soft
