"""Independent copies of an environment in its present state.

`copy.deepcopy` does not give these. It calls the constructor of an `EzPickle` environment again, which discards later
changes, and it shares functions, whose closures may refer to the original environment.
"""

import io
import pickle
from types import ModuleType
from typing import Any

import cloudpickle

from feint.io.extras import require


class EnvironmentCloner:
    """Serializes `env` once. Each call returns a new copy."""

    def __init__(self, env: Any) -> None:
        buffer = io.BytesIO()
        pickler = _StatePickler(buffer)
        pickler.dump(env)
        self._serialized, self._shared_objects = buffer.getvalue(), pickler.shared_objects

    def __call__(self) -> Any:
        return _StateUnpickler(io.BytesIO(self._serialized), self._shared_objects).load()


class _StatePickler(cloudpickle.Pickler):
    """Pickles environments by their attributes and local functions by value. Classes and modules are shared."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        gym = require("gymnasium", "policies")
        self._environment_types = gym.Env, gym.utils.EzPickle
        self.shared_objects: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, type | ModuleType):
            return None
        self.shared_objects.append(value)
        return len(self.shared_objects) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._environment_types):
            return _allocate_instance, (type(value),), object.__getstate__(value), None, None, _restore_attributes
        return super().reducer_override(value)


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared_objects: list[Any]) -> None:
        super().__init__(file)
        self._shared_objects = shared_objects

    def persistent_load(self, index: int) -> Any:
        return self._shared_objects[index]


def _allocate_instance(cls: type) -> Any:
    return object.__new__(cls)


def _restore_attributes(instance: Any, state: Any) -> None:
    """`state` is that of `object.__getstate__`: the instance's dict, or that and the values of its slots."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(instance).update(attributes or {})
    for name, value in slots.items():
        setattr(instance, name, value)
