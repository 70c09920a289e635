"""Copies of feint's own entries, each with the files that it loads."""

import ast
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from feint.tournament import references
from feint.tournament.entries import Entry, Program, located
from feint.tournament.reachability import find_unreachable_strings
from feint.tournament.versions import Versions


def copy_entry(
    entry: Entry, folder: Path, out: Path, versions: Versions, broken: bool = False, *, reachable_only: bool = False
) -> Entry:
    """The entry as it loads from the new `folder`. With `broken`, one that does not load at all is copied too.

    With `reachable_only`, it omits the files that a shared script names only in code that this entry does not reach.
    """
    player, home = entry.player, _normal(entry.home)
    assert not isinstance(player, Program)
    version = versions.of(entry)

    def relative(spec: str) -> str:
        for path in references.paths(spec, home):
            spec = spec.replace(path, os.path.relpath(located(path, home), home))
        return spec

    named = [_normal(located(path, home)) for spec in references.specs(player) for path in references.paths(spec, home)]
    # A word such as "data" may name a folder by chance, so folders come along only if they make the difference.
    for folders in (False, True):
        paths = _with_companions(named, home, _normal(out), folders, set())
        if reachable_only:
            scripts = [script for path in paths for script in _list_scripts(path)]
            excluded = find_unreachable_strings(scripts, references.specs(player))
            paths = _with_companions(named, home, _normal(out), folders, excluded)
        inner = _copy(paths, home, folder)
        copy = replace(entry, player=player.respelt(relative), home=inner)
        if (broken and str(entry) in versions.unloadable) or versions.anew().of(copy) == version:
            for cache in list(folder.rglob("__pycache__")):
                shutil.rmtree(cache)
            return copy
        shutil.rmtree(folder)
    raise entry.refusal(
        "It does not load the same from a copy. Check that it loads at all, and that its script names each "
        "file that it reads in one piece of text; or give the file as weights."
        + " A shared script must load each model's files inside that model's own function."
        * reachable_only
    )


def _copy(paths: set[Path], home: Path, folder: Path) -> Path:
    """The files keep their places relative to each other, since scripts find them so. Returns the new home."""
    root = Path(os.path.commonpath([home, *(path.parent for path in paths)]))
    (inner := folder / home.relative_to(root)).mkdir(parents=True)
    for path in paths:
        (copy := folder / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, ignore=shutil.ignore_patterns("__pycache__", ".*"), dirs_exist_ok=True)
        else:
            shutil.copyfile(path, copy)
    return inner


def _with_companions(named: list[Path], home: Path, out: Path, folders: bool, excluded: set[str]) -> set[Path]:
    """With the modules that scripts import from beside them, the files that they name, and an ONNX file's weights."""
    found, pending = set[Path](), list(named)
    while pending:
        if (path := pending.pop()) in found:
            continue
        found.add(path)
        if path.suffix == ".onnx":
            pending += [other for other in path.parent.iterdir() if other.name.startswith(f"{path.name}.")]
        for script in _list_scripts(path):
            for other in {
                _normal(base / word) for word in _mentioned(script, excluded) for base in (path.parent, home)
            }:
                # A folder that holds the script or the export would bring everything with it.
                around = any(inside.is_relative_to(other) for inside in (path, home, out))
                if other.exists() and not around and (folders or not other.is_dir() or _is_package(other)):
                    pending.append(other)
    return found


def _list_scripts(path: Path) -> list[Path]:
    return list(path.rglob("*.py")) if path.is_dir() else [path] * (path.suffix == ".py")


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


def _mentioned(script: Path, excluded: set[str]) -> set[str]:
    """The relative paths that a script's imports and string literals, other than `excluded`, could mean."""
    words = set()
    with suppress(SyntaxError, ValueError):  # loading it will say what is wrong
        for node in ast.walk(ast.parse(script.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                words |= {module.partition(".")[0] + end for module in modules if module for end in ("", ".py")}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not node.value.startswith("/"):
                words |= {node.value} - excluded
    return words


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))
