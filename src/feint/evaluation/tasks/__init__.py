"""Models that are not classifiers of arrays: tables, text, speech, scenes and policies.

A kind's module has `open_task(order)`, which gives None at once, and imports nothing heavy, if the order is not for it.
"""

from importlib import import_module

from feint.core.kinds import OTHERS
from feint.evaluation.tasks.base import Order, Task


def task_for(order: Order) -> Task | None:
    """The task that `order` is, or None for a classifier of arrays."""
    tasks = (import_module(f"{__name__}.{kind}").open_task(order) for kind in OTHERS)
    return next((task for task in tasks if task is not None), None)
