"""The model, data and defenses that a stored run names, and whether loading them would run code."""

import os
import re
import shlex
from pathlib import Path

from feint.core.errors import InputError
from feint.defenses.registry import methods
from feint.evaluation.runs.folder import Folder
from feint.io.models.hubs import HUBS
from feint.io.paths import at_home

_SCRIPT = re.compile(r"\.py(:|$)", re.IGNORECASE)
_PLAIN_VALUE = re.compile(r"[\w.+/-]*")


def resolve_path(run: Folder, spec: str) -> str:
    """Return `spec` with a relative path taken from where the run was started."""
    moved = os.path.normpath(run.path.resolve() / run.directory / spec)
    return moved if Path(moved).exists() or Path(moved.rpartition(":")[0]).is_file() else spec


def resolve_stored_spec(run: Folder, spec: str | None, option: str, trust_code: bool) -> str:
    """Return the run's own `model`, `data` or `defense`. Refuse one that runs code, unless `trust_code`."""
    if spec is None:
        raise InputError(f"The run's {option} came from Python. Give it again, with --{option} or {option}=.")
    spec = resolve_path(run, spec)
    is_safe = {"model": _is_safe_model, "data": _is_safe_data, "defense": _is_safe_defense}[option]
    if not (trust_code or is_safe(spec)):
        raise InputError(
            f"The run's {option} is code, and check runs none that only the run names. If you trust it, give "
            f"--{option} {shlex.quote(spec)}, or --trust-code (trust_code=True) for all of the run's code."
        )
    return spec


def _is_safe_model(spec: str) -> bool:
    """A directory from `feint train` is not safe: it may hold code, and names classes to import."""
    if _SCRIPT.search(spec):
        return False
    return spec.partition(":")[0] in HUBS or (spec.lower().endswith((".onnx", ".skops")) and not at_home(spec).is_dir())


def _is_safe_data(spec: str) -> bool:
    """Gymnasium imports the module in an id of the form `module:ID`."""
    return not (_SCRIPT.search(spec) or re.match("gym:.*:", spec, re.DOTALL))


def _is_safe_defense(spec: str) -> bool:
    """A fitted defense's file holds no code, but an argument of a named defense may be a model."""
    name, _, arguments = spec.partition(":")
    if name.lower() not in methods() and at_home(spec).is_file():
        return True
    words = filter(None, map(str.strip, arguments.split(",")))
    values = (word.split("=", 1)[-1] for word in words)
    return all(_PLAIN_VALUE.fullmatch(value) and not at_home(value).is_dir() for value in values)
