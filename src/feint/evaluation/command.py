"""The line that repeats a job."""

import shlex
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from feint.attacks import FITTED, METHODS, Fitted
from feint.core.attack import Attack
from feint.core.kinds import KindThreat
from feint.core.threat import Threat, exact_budget
from feint.core.threats.entries import constructor
from feint.evaluation.composite.spelling import spell

_ATTACK_FLAGS = ("steps", "step_size", "restarts", "queries", "loss", "epochs")


def command(
    model: str | None,
    data: str | None,
    threats: Sequence[Threat],
    attack: Attack | None,
    options: dict[str, Any],
) -> str:
    """A shell command where one can say it all, and otherwise a Python call. Options of None are left out."""
    options = {name: value for name, value in options.items() if value is not None}
    ours = attack is None or (type(attack) in (METHODS | FITTED).values() and all(options.get("surrogates", ())))
    expressible = ours and threats[0].levels is None
    if isinstance(attack, Fitted):
        objects = ... in options.values() or any(not isinstance(getattr(attack, name), str) for name in attack.given)
        expressible &= not objects and (not attack.fitted or attack.learned.file is not None)
    specs = _specs(threats)
    if model is None or data is None or not expressible or specs is None:
        return _python(model, data, threats, attack, options)
    balls = [member for threat in threats for member in threat.members]
    flags: dict[str, Any] = {} if specs else {"norm": [member.norm.lower() for member in threats[0].members]}
    if not specs and threats[0].eps is not None:
        flags["eps"] = [exact_budget(ball.radius) for ball in balls]
    settings = []
    if isinstance(attack, Fitted) and attack.fitted:
        flags["method"] = attack.learned.file
    elif attack is not None:
        flags["method"] = attack.name.lower()
        for name, value in _changed(attack).items():
            if name in _ATTACK_FLAGS:
                flags[name] = value
            else:
                settings += ["--set", f"{name}={value}"]
    words = ["feint", _job(attack, options), _escape_path(model), _escape_path(data)]
    words += [word for spec in specs for word in ("--threat", spec)]
    for defense in options.pop("defenses", ()):
        words += ["--defense", defense]
    for surrogate in options.pop("surrogates", ()):
        words += ["--surrogate", surrogate]
    for name, value in (flags | options).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(words + settings)


def _escape_path(path: str) -> str:
    """Return a path that the command line does not parse as an option."""
    return f"./{path}" if path.startswith("-") else path


def _specs(threats: Sequence[Threat]) -> list[str] | None:
    if not isinstance(first := threats[0], KindThreat):
        return spell(first)
    text = first.spell(threats)  # type: ignore[arg-type]
    return None if text is None else [f"{first.norm.lower()}:{text}".rstrip(":")]


def _job(attack: Attack | None, options: dict[str, Any]) -> str:
    return "attack" if attack is not None else "certify" if "method" in options else "evaluate"


def _python(
    model: str | None,
    data: str | None,
    threats: Sequence[Threat],
    attack: Attack | None,
    options: dict[str, Any],
) -> str:
    made = [constructor(threat) for threat in threats]
    words = [repr(model) if model else "model", repr(data) if data else "data"]
    words.append(made[0] if len(made) == 1 else f"[{', '.join(made)}]")
    if isinstance(attack, Fitted) and attack.fitted:
        words.append(repr(attack.learned.file) if attack.learned.file else "fitted")
    elif attack is not None:
        home = "feint.attacks." if type(attack).__module__.startswith("feint.") else ""
        words.append(f"{home}{attack.name}({', '.join(f'{k}={v!r}' for k, v in _changed(attack).items())})")
    for name, value in options.items():
        if name == "surrogates" and not all(value):
            words.append("surrogates=surrogates")
        else:
            words.append("target=targets" if name == "target" and isinstance(value, list) else f"{name}={value!r}")
    return f"feint.{_job(attack, options)}({', '.join(words)})"


def _changed(attack: Attack) -> dict[str, Any]:
    return {f.name: getattr(attack, f.name) for f in fields(attack) if getattr(attack, f.name) != f.default}
