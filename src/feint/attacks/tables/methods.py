"""The attacks on tables, as users name them. The task runs them, since they work on rows and not on tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.run import Run


@dataclass(frozen=True)
class TableAttack(Attack):
    """It takes Linf, L2 and L1 too, where the data is a table."""

    access = "labels"
    norms = ("Features",)
    minimal = True

    def search(self, run: Run) -> Iterator[None]:
        raise InputError(f"{self.name} works on tables only.")


@dataclass(frozen=True)
class RegionExact(TableAttack):
    """The exact region-based attack on scikit-learn's linear models, trees, forests and 1-NN (Yang et al. 2020).

    It finds the nearest point of any region with a wrong class, or with a budget any point within it. The paper lists
    the regions, which a forest has too many of. Here they are searched by branch and bound on the program of
    Kantchelian et al. 2016, and bounds rule out most Voronoi cells unsolved. It stops after `seconds` on one sample.
    """

    paper = "Yang et al. 2020"

    seconds: float = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.seconds, bool) or not isinstance(self.seconds, int | float) or not 0 < self.seconds < 1e9:
            raise InputError(f"RegionExact's seconds must be a number above 0, not {self.seconds!r}.")


@dataclass(frozen=True)
class RegionApprox(TableAttack):
    """The approximate region-based attack: only the regions of nearby points with a wrong class (Yang et al. 2020).

    It takes k-NN too. `candidates` is the number of those points, as the paper has it for forests. They are the stored
    points of a k-NN. A forest keeps no training data, so there they are rows of the data that it is given.
    """

    paper = "Yang et al. 2020"

    candidates: int = 100


@dataclass(frozen=True)
class FeatureSearch(TableAttack):
    """A search by queries on any model of a table, with scores that may be flat, or with labels alone.

    It is feint's own. It climbs by coordinates, as the cube attack does on trees (Andriushchenko and Hein 2019), and
    walks along the boundary from other rows of the data, as HopSkipJump does. `queries` is the standard effort's.
    """

    paper = "feint, after Andriushchenko and Hein 2019"

    queries: int = 5000
