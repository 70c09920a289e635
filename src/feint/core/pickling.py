"""Objects with their code, for another process of the same user."""

import io
from annotationlib import Format, ForwardRef, get_annotations
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, TypeAliasType

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """cloudpickle evaluates annotations, which may name what only a type checker imports, or the receiver lacks."""

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, ForwardRef):
            return ForwardRef, (part.__forward_arg__,)
        if isinstance(part, TypeAliasType):
            return partial(TypeAliasType, type_params=part.__type_params__), (part.__name__, Any)
        try:
            return super().reducer_override(part)
        except NameError, AttributeError, TypeError:
            if not isinstance(part, FunctionType):
                raise
            return super().reducer_override(_with_quoted_annotations(part))


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _with_quoted_annotations(function: FunctionType) -> FunctionType:
    code, defaults = function.__code__, function.__defaults__
    copy = FunctionType(code, function.__globals__, None, defaults, function.__closure__, function.__kwdefaults__)
    update_wrapper(copy, function)
    copy.__dict__ = dict(vars(function))
    copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy
