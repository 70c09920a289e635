"""Which estimators have regions that can be searched."""

from typing import Any

import numpy as np

from feint.attacks.tables.convex import Linear, Neighbours
from feint.attacks.tables.ensemble import Categories, ensemble_of
from feint.attacks.tables.forest import Forest
from feint.attacks.tables.question import Regions
from feint.attacks.tables.rescaled import SCALERS, Rescaled
from feint.attacks.tables.space import Space


def regions_of(estimator: Any, space: Space, categories: Categories) -> Regions | None:
    """None for anything but scikit-learn's own classes: a subclass or a patched method may answer in another way."""
    kind = type(estimator)
    if not kind.__module__.startswith("sklearn.") or any(callable(getattr(kind, name, 0)) for name in vars(estimator)):
        return None
    if kind.__name__.endswith("SearchCV"):
        return regions_of(estimator.best_estimator_, space, categories)
    if kind.__name__ == "Pipeline":
        *scalers, last = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        if categories or any(type(step).__name__ not in SCALERS for step in scalers):
            return None
        rescaled = Rescaled(scalers, space)
        if (regions := regions_of(last, rescaled.inner, {})) is None:
            return None
        rescaled.regions = regions
        return rescaled
    if (ensemble := ensemble_of(estimator, categories)) is not None:
        split_on_sets = [tree.column[at] for tree in ensemble.trees for at in tree.sets]
        return Forest(ensemble, space) if space.categorical[space.owner[split_on_sets]].all() else None
    if categories:
        return None
    linear_svm = kind.__name__ in ("SVC", "NuSVC") and estimator.kernel == "linear" and len(estimator.classes_) == 2
    if linear_svm or "LinearClassifierMixin" in (base.__name__ for base in kind.__mro__):
        return Linear(estimator, space)
    euclidean = kind.__name__ == "KNeighborsClassifier" and estimator.effective_metric_ in ("euclidean", "l2")
    if euclidean and isinstance(estimator._fit_X, np.ndarray) and not callable(estimator.weights):
        return Neighbours(estimator, space)
    return None
