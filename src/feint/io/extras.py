"""Libraries that load on first use, and what they fetch."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from types import ModuleType

from feint.core.errors import InputError, brief
from feint.core.process_lock import lock_process_state


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which feint's `extra` installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"This needs the library {error.name}. {_remedy(extra)}") from None


def _remedy(extra: str) -> str:
    """The libraries go by their own names, because `pip install feint[...]` could fetch a stranger's."""
    from importlib import metadata

    # A checkout that is only on the path has no metadata.
    lines = [line for found in metadata.distributions(name="feint") for line in found.requires or []]
    wanted = {re.split(r"[^\w.-]", line)[0]: line for line in lines if re.search(rf"extra == .{extra}.", line)}
    command = f"pip install {shlex.join(wanted or [f'.[{extra}]'])}"
    for name, line in wanted.items():
        if (limit := re.search(r"python_version < .3\.(\d+)", line)) and sys.version_info[1] >= int(limit[1]):
            return (
                f"It needs Python 3.{int(limit[1]) - 1}, since {name} has no build for a newer one yet.\n"
                f"Install feint there, and run: {command}"
            )
    return f"Run: {command}"


@contextmanager
def fetching(what: str, remedy: str = "Check the name and the connection.") -> Iterator[None]:
    """Run other people's code, with its failures as refusals and its prints kept out of JSON output."""
    try:
        with lock_process_state(), redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {what} ({brief(error)}). {remedy}") from error
