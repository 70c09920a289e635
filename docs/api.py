"""Writes api.md from the docstrings: `make api`."""

import ast
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

WITHIN = (
    "attacks",
    "attacks.transfer",
    "defenses",
    "defenses.fitted",
    "training",
    "studies",
    "tournament",
    "io",
    "report",
)
PACKAGES = ["feint", *(f"feint.{name}" for name in WITHIN)]
HEAD = """\
# API reference

`make api` writes this page from the docstrings. The other pages show the calls in use.
"""


def public(package: str) -> dict[str, Any]:
    """The classes and functions that a package exports."""
    module = import_module(package)
    names = [name for name in dir(module) if not name.startswith("_")]
    found = {name: getattr(module, name) for name in names}
    kept = [name for name, thing in found.items() if callable(thing) and thing.__module__.startswith("feint.")]
    return {name: found[name] for name in sorted(kept, key=lambda name: (inspect.isclass(found[name]), name.lower()))}


def signature(thing: Any) -> str:
    """With no annotations, some of which only type checkers can resolve. A default that is an object shows as `...`."""
    if inspect.isclass(thing):
        ours = getattr(thing.__init__, "__module__", "").startswith("feint.")
        if inspect.isabstract(thing) or not ours:
            return ""
    whole = inspect.signature(thing, annotation_format=Format.FORWARDREF)
    parameters = [
        one.replace(annotation=one.empty, default=one.default if one.default is one.empty else Shown(one.default))
        for one in whole.parameters.values()
        if one.name not in ("self", "cls")
    ]
    return str(whole.replace(parameters=parameters, return_annotation=whole.empty))


class Shown:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "..." if "<" in repr(self.value) else repr(self.value)


def markdown(docstring: str) -> str:
    """`Args:` becomes a list, and what Markdown would take for a tag or for emphasis stays text."""
    parts = re.split(r"(`[^`]*`)", inspect.cleandoc(docstring))
    text = "".join(part if part.startswith("`") else re.sub(r"([<*])", r"\\\1", part) for part in parts)
    text, _, arguments = text.partition("Args:\n")
    return text + re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE)


@cache
def definition(kind: type) -> ast.ClassDef:
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]


def members(kind: type) -> Iterator[tuple[str, str]]:
    """The public attributes, properties and methods that the class itself documents."""
    body = definition(kind).body
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef):
            is_value = isinstance(vars(kind)[node.name], property | cached_property)
            name, text = node.name + ("" if is_value else signature(getattr(kind, node.name))), ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            name, text = ast.unparse(node.target), after.value.value
        else:
            continue
        if text and (not name.startswith("_") or name.startswith("__call__")):
            yield name, text


def docstring(thing: Any) -> str | None:
    # A dataclass with no docstring is given its signature for one.
    return ast.get_docstring(definition(thing)) if inspect.isclass(thing) else thing.__doc__


def entry(package: str, name: str, thing: Any) -> Iterator[str]:
    yield f"### {package.removeprefix('feint.')}.{name}"
    if called := signature(thing):
        yield f"`{name}{called}`"
    yield markdown(docstring(thing) or "")
    if inspect.isclass(thing):
        yield "\n".join(f"- `{member}`: {' '.join(markdown(text).split())}" for member, text in members(thing))


def reference() -> str:
    parts = [HEAD.strip(), " · ".join(f"[`{package}`](#{package.replace('.', '')})" for package in PACKAGES)]
    seen = set()
    for package in PACKAGES:
        parts += [f"## {package}", markdown(import_module(package).__doc__).partition("\n\n")[0]]
        for name, thing in public(package).items():
            if thing not in seen:
                seen.add(thing)
                parts += entry(package, name, thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference(), encoding="utf-8")
