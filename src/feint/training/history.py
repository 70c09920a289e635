"""How each epoch did on the validation split, and which was best."""

from dataclasses import asdict, dataclass, field
from typing import Any

_COLLAPSE = 0.5
_LEAST_FALL = 0.1


@dataclass(frozen=True)
class Epoch:
    epoch: int
    """Counted from 1."""
    loss: float
    clean_accuracy: float
    robust_accuracy: float
    settled: bool
    """Whether the method allows its model to be kept."""
    certified_accuracy: float | None = None
    """For a method that trains for certificates."""

    def line(self, attacked: bool) -> str:
        """With no budget, the robust accuracy is merely the clean one, and is left out."""
        line = f"loss {self.loss:.3f}, validation {self.clean_accuracy:.1%} clean"
        line += f", {self.robust_accuracy:.1%} robust" * attacked
        return line if self.certified_accuracy is None else f"{line}, {self.certified_accuracy:.1%} certified"


@dataclass
class History:
    floor: float
    """Robust accuracies up to this count as equal, so that clean accuracy decides between them."""
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch | None:
        def merit(e: Epoch) -> tuple[float, ...]:
            return e.certified_accuracy or 0, max(e.robust_accuracy, self.floor), e.clean_accuracy, e.epoch

        return max((epoch for epoch in self.epochs if epoch.settled), key=merit, default=None)

    @property
    def collapse(self) -> str | None:
        """A warning, if the model lost its robustness and kept its clean accuracy (Wong et al. 2020)."""
        best = self.best
        for later in self.epochs[best.epoch :] if best else ():
            assert best is not None
            floor = min(_COLLAPSE * best.robust_accuracy, best.robust_accuracy - _LEAST_FALL)
            if later.robust_accuracy < floor and later.clean_accuracy >= best.robust_accuracy:
                return (
                    f"Catastrophic overfitting: the robust accuracy fell from {best.robust_accuracy:.1%} in epoch "
                    f"{best.epoch}, which was kept, to {later.robust_accuracy:.1%} in epoch {later.epoch}. "
                    "Attacks of several steps, as in pgd, avoid it."
                )
        return None

    def to_dict(self) -> dict[str, Any]:
        return {"best_epoch": self.best and self.best.epoch, "history": list(map(asdict, self.epochs))}
