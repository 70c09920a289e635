"""Detection by the weakest principal components."""

import math

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.defenses.base import Seen
from feint.defenses.detectors.base import Calibrated
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole
from feint.twin.sealed import sealed

_ENTRIES, _SAMPLES, _COMPONENTS = 1 << 26, 8192, 1024
_FLOOR = 1 / (12 * 255**2)  # the variance of rounding to 8 bits


class PCA(Calibrated):
    """The mean square of the input's whitened coefficients on its weakest components (Hendrycks and Gimpel 2017).

    It leaves out so many of the strongest `components`: by default, half. Large inputs have more components than
    can be estimated, so those past the first 1,024, or past a quarter of the samples, share one variance. The score
    is the logarithm, and reads the input alone.
    """

    paper = "Hendrycks and Gimpel 2017"
    any_model = True

    centre: Tensor
    basis: Tensor
    precisions: Tensor
    """One for each component, which is zero if it is left out, and then one for all the others."""

    def __init__(self, false_positive_rate: float = 0.05, components: int | None = None) -> None:
        super().__init__(false_positive_rate)
        self.components = None if components is None else whole(self, "components", components, 0)

    def score(self, seen: Seen) -> Tensor:
        return sealed(seen.x, self._score)

    def _score(self, x: Tensor) -> Tensor:
        centred = x.flatten(1).float() - self.centre
        coefficients = centred @ self.basis.T
        energy = coefficients.square() @ self.precisions[:-1]
        if len(self.basis) < centred.shape[1]:
            energy = energy + (centred - coefficients @ self.basis).square().sum(1) * self.precisions[-1]
        return (energy + 1e-12).log()

    def _train(self, lesson: Lesson) -> None:
        entries = math.prod(lesson.shape)
        x = torch.cat(
            [x.flatten(1) for x, _, _ in lesson[: min(_SAMPLES, max(_ENTRIES // entries, 64))].batches("Reading")]
        )
        known = min(entries, len(x) // 4, _COMPONENTS)
        skipped = known // 2 if self.components is None else self.components
        if skipped > min(known, entries - 1):
            raise InputError(
                f"PCA can leave out at most {min(known, entries - 1)} components of this data, not {skipped}."
            )
        centre = x.mean(0)
        _, values, basis = torch.linalg.svd(x.sub_(centre), full_matrices=False)
        variances = values.square() / (len(x) - 1)
        variances = torch.cat([variances[:known], variances[known:].sum(0, True) / max(entries - known, 1)])
        precisions = 1 / (variances + _FLOOR) / (entries - skipped)
        precisions[:skipped] = 0
        self._keep({"centre": centre, "basis": basis[:known].clone(), "precisions": precisions})
