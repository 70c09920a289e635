"""The count of passes through a model."""

from dataclasses import dataclass

from feint.core.limits import reserve_queries


@dataclass
class Cost:
    """Rows passed through the model, forward and backward.

    An increase of `forward` counts towards the call's limits and may raise LimitReached, so it must precede the pass.
    """

    forward: int = 0
    backward: int = 0

    def __setattr__(self, name: str, value: int) -> None:
        if name == "forward" and (increase := value - vars(self).get(name, value)) > 0:
            reserve_queries(increase)
        super().__setattr__(name, value)

    def add_completed(self, other: Cost) -> None:
        """Add passes that have already counted towards the limits."""
        vars(self).update(forward=self.forward + other.forward, backward=self.backward + other.backward)


class UnmeteredCost(Cost):
    """The cost of a wrapper around a model that counts its own queries. `timeout` applies."""

    def __setattr__(self, name: str, value: int) -> None:
        reserve_queries(0)
        vars(self)[name] = value
