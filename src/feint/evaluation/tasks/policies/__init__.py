"""The task for policies: a sample is a seeded episode, and its example is the change to each observation."""

import os
import sys
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from feint.evaluation.tasks.base import Order, Task


def open_task(order: Order) -> Task | None:
    if not _is_environment(order.data):
        return None
    from feint.evaluation.tasks.policies.opening import opened

    return opened(order)


def _is_environment(data: Any) -> bool:
    """No other data is code."""
    if isinstance(data, str | os.PathLike):
        spec = os.fspath(data)
        return spec.startswith("gym:") or spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")
    gym = sys.modules.get("gymnasium")
    if gym is None:
        return isinstance(data, FunctionType | MethodType | partial)
    is_class = isinstance(data, type) and issubclass(data, gym.Env)
    return is_class or isinstance(data, gym.Env | gym.vector.VectorEnv | FunctionType | MethodType | partial)
