"""The source of the user's own classes and functions, gathered into one file that runs nothing else of theirs."""

import __future__

import ast
import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from feint.io.fingerprint import is_users
from feint.io.models.imports import find_scope, is_scoped

_HEAD = '"""The classes of the trained model, copied from their source."""\n\nfrom __future__ import annotations\n'
_Use = tuple[str, Any, set[str]]


class Indescribable(Exception):
    """Something that a model holds cannot be written down."""


def importable(value: Any) -> str:
    """A library's class or function as `module:name`."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if getattr(sys.modules.get(module or ""), name, None) is not value:
        raise Indescribable(repr(value)[:60])
    return f"{module}:{name}"


def is_own(value: Any) -> bool:
    if not isinstance(value, type | FunctionType):
        return False
    return value.__module__ == "__main__" or is_users(value.__module__) or is_scoped(value)


def _is_own_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and (is_scoped(value) or is_users(value.__name__))


class Definitions:
    """Each class or function that is added, after the imports, constants and definitions that it uses."""

    def __init__(self) -> None:
        self._bound: dict[str, Any] = {}
        self._imports: list[str] = []
        self._blocks: list[str] = []

    def add(self, value: Any) -> str:
        """Returns its name in the file."""
        pending: list[_Use] = [(value.__name__, value, set())]
        while pending:
            self._bind(*pending.pop(0), pending)
        return str(value.__name__)

    def __str__(self) -> str:
        return "\n\n\n".join(["\n".join([_HEAD, *sorted(self._imports)]), *self._blocks]) + "\n" if self._blocks else ""

    def _bind(self, name: str, value: Any, attributes: set[str], pending: list[_Use]) -> None:
        """`attributes` are the names that the code which uses `value` may look up on it."""
        neighbour = _is_own_module(value)
        if name not in self._bound:
            self._bound[name] = value
            self._define(name, value, pending)
        elif self._bound[name] is not value and repr(self._bound[name]) != repr(value):
            raise Indescribable(f"two things called {name}")
        for attribute in sorted(attributes & vars(value).keys()) if neighbour else ():
            self._bind(attribute, getattr(value, attribute), attributes, pending)
            self._blocks.append(f"{name}.{attribute} = {attribute}")

    def _define(self, name: str, value: Any, pending: list[_Use]) -> None:
        if _is_own_module(value):
            self._bind("SimpleNamespace", SimpleNamespace, set(), pending)
            self._blocks.append(f"{name} = SimpleNamespace()")
        elif isinstance(value, ModuleType):
            self._imports.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif is_own(value) and name == value.__name__:
            with find_scope(inspect.unwrap(value)).activate():
                self._copy(value, pending)
        elif is_own(value):
            self._bind(value.__name__, value, set(), pending)
            self._blocks.append(f"{name} = {value.__name__}")
        elif _is_literal(value):
            self._blocks.append(f"{name} = {value!r}")
        elif callable(value) and hasattr(value, "__name__"):
            module, _, original = importable(value).partition(":")
            self._imports.append(f"from {module} import {original}" + f" as {name}" * (name != original))
        # Anything else is left out. Mostly only a constructor reads it, and those are never run.

    def _copy(self, value: Any, pending: list[_Use]) -> None:
        try:
            source = textwrap.dedent(inspect.getsource(value)).rstrip()
            code = compile(source, "", "exec", __future__.annotations.compiler_flag)
        except OSError, TypeError, SyntaxError:
            raise Indescribable(f"{value.__qualname__}, whose source cannot be read") from None
        if not value.__name__.isidentifier():
            raise Indescribable("a lambda")
        scope = getattr(inspect.unwrap(value), "__globals__", None) or vars(sys.modules[value.__module__])
        steps = list(_instructions(code))
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for step in steps:
            known = step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval in scope and step.argval[:2] != "__"
            # Bases, decorators and defaults must come first. What a function's body reads can wait.
            if known and step.opname == "LOAD_NAME":
                self._bind(step.argval, scope[step.argval], attributes, pending)
            elif known:
                pending.append((step.argval, scope[step.argval], attributes))
        self._blocks.append(source)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_literal(value: Any) -> bool:
    try:
        return type(ast.literal_eval(repr(value))) is type(value)
    except ValueError, SyntaxError:
        return False
