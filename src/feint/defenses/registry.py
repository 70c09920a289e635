"""The defenses by name, and from files."""

import ast
import inspect
import os
from typing import Any, get_args

from feint import defenses
from feint.core.errors import InputError, brief
from feint.core.saved import Saved
from feint.defenses.base import Defense
from feint.io.paths import at_home


def methods() -> dict[str, type[Defense]]:
    """Each defense of the package under its name on the command line."""
    kinds = (kind for kind in vars(defenses).values() if isinstance(kind, type) and issubclass(kind, Defense))
    return {kind.__name__.lower(): kind for kind in kinds if kind.paper}


def by_name(name: str) -> type[Defense]:
    """The defense of this name, in any letter case and with any punctuation."""
    key, known = "".join(filter(str.isalnum, name.lower())), methods()
    if key not in known:
        raise InputError(f"There is no defense or file called {name!r}. Choose from {', '.join(known)}.")
    return known[key]


def usage(kind: type[Defense]) -> str:
    """A defense's arguments with their defaults."""
    parameters = inspect.signature(kind).parameters.values()
    return ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters) or "no settings"


def load(path: str | os.PathLike[str]) -> Defense:
    """The fitted defense that was saved in this file."""
    saved = Saved.read(at_home(path))
    kind = methods().get(str(saved.kind).lower())
    if kind is None:
        raise InputError(f"{path} holds a {saved.kind}, which is not one of feint's defenses.")
    try:
        return kind.restore(saved).eval()
    except (TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} does not hold a whole {kind.__name__} ({brief(error)}). Fit it again.") from None


def parse(spec: str | os.PathLike[str]) -> Defense:
    """A defense from `NAME`, `NAME:VALUE,VALUE`, `NAME:SETTING=VALUE` or the path of a saved one."""
    name, _, text = os.fspath(spec).partition(":")
    if not isinstance(spec, str) or (name.lower() not in methods() and os.path.isfile(at_home(spec))):  # noqa: PTH113
        return load(spec)
    kind, values, settings = by_name(name), [], {}
    for word in filter(None, map(str.strip, text.split(","))):
        key, equals, value = word.partition("=")
        if equals:
            settings[key.replace("-", "_")] = value
        else:
            values.append(word)
    try:
        call = inspect.signature(kind).bind(*values, **settings)
    except TypeError as error:
        raise InputError(f"Cannot read the defense {spec!r} ({error}). It takes: {usage(kind)}.") from None
    for key, given in call.arguments.items():
        if isinstance(given, str):
            call.arguments[key] = _value(given, call.signature.parameters[key])
    return kind(*call.args, **call.kwargs)


def _value(text: str, parameter: inspect.Parameter) -> Any:
    if str in get_args(parameter.annotation) and text.lower() != "none":
        return text  # the layer "3.10" is not the layer "3.1"
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / float(bottom) if slash else ast.literal_eval(text.capitalize())
    except ValueError, TypeError, SyntaxError, ZeroDivisionError:
        return text
