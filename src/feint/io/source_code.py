"""A function's code by its syntax tree, which unlike its bytecode is the same in every Python version."""

import ast
import functools
import linecache
import pickle
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any

# Compiles the source on standard input, and runs none of it.
_COMPILER_SCRIPT = """
import pickle, sys, types
def convert(value):
    if not isinstance(value, types.CodeType):
        return value
    fields = {name: getattr(value, name) for name in ("co_code", "co_names", "co_name", "co_firstlineno")}
    return types.SimpleNamespace(**fields, co_consts=tuple(map(convert, value.co_consts)))
sys.stdout.buffer.write(pickle.dumps(convert(compile(sys.stdin.buffer.read().decode(), "", "exec"))))
"""
_COMPILER_TIMEOUT_SECONDS = 30


class ForeignCode(SimpleNamespace):
    """Some attributes of a code object that another Python version compiled."""


@dataclass(frozen=True)
class SourceLocation:
    """The function number `index` among those with this `name` that start on line `line_number` of `source`."""

    source: str
    name: str
    line_number: int
    index: int

    def describe_syntax(self) -> list[Any]:
        """The arguments and the body of each function on that line, without positions and comments."""
        definitions = _index_definitions(self.source)[self.name, self.line_number]
        return [self.index, [_describe_node([node.args, node.body]) for node in definitions]]

    def compile_with(self, interpreter: str) -> ForeignCode | None:
        """The function as the executable `interpreter` compiles it, or None if that is not installed or fails."""
        module = _compile_foreign(self.source, interpreter)
        matches = [] if module is None else _find_code(module, self.name, self.line_number)
        return matches[self.index] if self.index < len(matches) else None


def locate_source(code: CodeType) -> SourceLocation | None:
    """None if `code` has no source file, or if that file no longer compiles to `code`."""
    return _locate_source(code, code.co_filename)  # code objects compare equal across files


@functools.lru_cache(maxsize=4096)
def _locate_source(code: CodeType, filename: str) -> SourceLocation | None:
    linecache.checkcache(filename)
    source = "".join(linecache.getlines(filename))
    try:
        matches = _find_code(_compile_module(source), code.co_name, code.co_firstlineno)
    except SyntaxError, ValueError:
        return None
    if code not in matches or (code.co_name, code.co_firstlineno) not in _index_definitions(source):
        return None
    return SourceLocation(source, code.co_name, code.co_firstlineno, matches.index(code))


@functools.lru_cache(maxsize=16)
def _parse_module(source: str) -> ast.Module:
    return ast.parse(source)


@functools.lru_cache(maxsize=16)
def _compile_module(source: str) -> CodeType:
    return compile(_parse_module(source), "", "exec", dont_inherit=True)


@functools.lru_cache(maxsize=16)
def _index_definitions(source: str) -> dict[tuple[str, int], list[Any]]:
    """The function nodes by the `co_name` and `co_firstlineno` of their code."""
    definitions: dict[tuple[str, int], list[Any]] = {}
    for node in ast.walk(_parse_module(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            definitions.setdefault((node.name, [*node.decorator_list, node][0].lineno), []).append(node)
        elif isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
    return definitions


def _describe_node(node: Any) -> Any:
    """Empty fields are omitted, so that a field that a later Python version adds changes nothing."""
    if isinstance(node, ast.Constant):
        return [repr(node.value)]
    if isinstance(node, ast.AST):
        return [type(node).__name__, sorted((name, _describe_node(v)) for name, v in ast.iter_fields(node) if v)]
    return list(map(_describe_node, node)) if isinstance(node, list) else node


@functools.cache
def _compile_foreign(source: str, interpreter: str) -> ForeignCode | None:
    def convert(value: Any) -> Any:
        if not isinstance(value, SimpleNamespace):
            return value
        return ForeignCode(**vars(value) | {"co_consts": tuple(map(convert, value.co_consts))})

    command = [interpreter, "-I", "-S", "-c", _COMPILER_SCRIPT]
    try:
        process = subprocess.run(
            command, input=source.encode(), capture_output=True, check=True, timeout=_COMPILER_TIMEOUT_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        return None
    return convert(pickle.loads(process.stdout))


def _find_code(module: Any, name: str, line_number: int) -> list[Any]:
    return [code for code in _iterate_code(module) if (code.co_name, code.co_firstlineno) == (name, line_number)]


def _iterate_code(code: Any) -> Iterator[Any]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType | ForeignCode):
            yield constant
            yield from _iterate_code(constant)
