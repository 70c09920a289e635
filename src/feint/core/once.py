"""Passes that get a process ready, such as the trial of a twin. A job counts them once, however many make them."""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from feint.core.model import Cost

Trials = Counter[tuple[str, int, int]]
"""How often each method ran, by its name and its forward and backward passes."""


def once[Method: Callable[..., Any]](method: Method) -> Method:
    """Mark a method whose outcome is kept for later shards. Its object has a `model`."""

    @wraps(method)
    def marked(self: Any, *arguments: Any, **options: Any) -> Any:
        cost = self.model.cost
        before = without_trials(cost)
        outcome = method(self, *arguments, **options)
        after = without_trials(cost)
        trials(cost)[method.__name__, after.forward - before.forward, after.backward - before.backward] += 1
        return outcome

    return cast(Method, marked)


def trials(cost: Cost) -> Trials:
    """Those that `cost` includes. They are not a field, since a result's cost is two numbers."""
    return vars(cost).setdefault("trials", Trials())


def passes(made: Trials) -> Cost:
    return Cost(sum(forward for _, forward, _ in made.elements()), sum(back for _, _, back in made.elements()))


def without_trials(cost: Cost) -> Cost:
    aside = passes(trials(cost))
    return Cost(cost.forward - aside.forward, cost.backward - aside.backward)
