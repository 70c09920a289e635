"""Which string literals in shared scripts belong to other entries, so that an export omits the files they name."""

import ast
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

_MAIN_GUARD = "__name__ == '__main__'"


def find_unreachable_strings(scripts: Iterable[Path], specs: Sequence[str]) -> set[str]:
    """The string literals that occur only in top-level statements which no `file.py:name` in `specs` reaches.

    Names are matched across all `scripts` without regard to scope, which can only make more statements reachable.
    """
    if any(re.search(r"\.py(?![:\w])", spec) for spec in specs):  # the spec selects no name
        return set()
    unreached: list[ast.stmt] = []
    for script in scripts:
        with suppress(SyntaxError, ValueError):  # loading the script reports the error
            unreached += ast.parse(script.read_bytes()).body
    names = {name for spec in specs for name in re.findall(r"\.py:(\w+)", spec)}
    while reached := [statement for statement in unreached if _is_reached(statement, names)]:
        unreached = [statement for statement in unreached if statement not in reached]
        names |= _collect_strings(reached) | _collect_identifiers(reached)
    return _collect_strings(unreached) - names


def _is_reached(statement: ast.stmt, names: set[str]) -> bool:
    """Whether `statement` defines or mutates one of `names`. Any other kind, such as a loop, always counts."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name in names
        case ast.Assign(targets=targets):
            return bool(_collect_identifiers(targets) & names)
        case ast.AnnAssign(target=target) | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name() as target))):
            return bool(_collect_identifiers([target]) & names)
        case ast.If(test=test):
            return ast.unparse(test) != _MAIN_GUARD
    return True


def _collect_identifiers(roots: Iterable[ast.AST]) -> set[str]:
    identifiers = set()
    for node in (node for root in roots for node in ast.walk(root)):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name, asname=str()):
                identifiers.add(name)
    return identifiers


def _collect_strings(roots: Iterable[ast.AST]) -> set[str]:
    constants = (node.value for root in roots for node in ast.walk(root) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
