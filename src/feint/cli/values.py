"""From the text of options to the library's arguments."""

import ast
import math
import re
from typing import Any

import feint
from feint.core.errors import InputError

NORMS = ("linf", "l2", "l1", "l0", "pixels")


def numbers(text: str | None, flag: str) -> list[float] | None:
    """Numbers or fractions with commas between them."""
    if text is None:
        return None
    try:
        parts = [part.partition("/") for part in text.split(",")]
        given = [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
    except ValueError, ZeroDivisionError:
        given = [math.nan]
    if not all(map(math.isfinite, given)):
        raise InputError(f"{flag} takes numbers such as 0.5 or 8/255, with commas between them, not {text!r}.")
    return given


def budgets(text: str | None) -> list[float]:
    given = numbers(text, "--eps") or []
    if any(value < 0 for value in given):
        raise InputError(f"--eps takes budgets from 0 up, such as 8/255, not {text!r}.")
    return given


def norms(text: str, eps: list[float]) -> list[str]:
    """One norm, or one for each budget of a union."""
    names = [name.strip().lower() for name in text.split(",")]
    if not set(names) <= set(NORMS):
        raise InputError(f"--norm takes {', '.join(NORMS)}, not {text!r}.")
    if len(names) > 1 and len(names) != len(eps):
        raise InputError("A union takes one budget for each norm, such as --norm linf,l2 --eps 0.3,2.")
    if len(names) > 1 and not all(eps):
        raise InputError("The budgets of a union must be above 0. Leave out the norm whose budget is 0.")
    return names


def target(text: str | None) -> str | list[str] | None:
    return text.split(",") if text and "," in text and text.replace(",", "").isdecimal() else text


def loading(
    weights: str | None, bounds: str | None, mean: str | None, std: str | None, device: str | None
) -> dict[str, Any]:
    """The options that say how to load MODEL, as the library's arguments."""
    normalisation = {"mean": numbers(mean, "--mean"), "std": numbers(std, "--std")}
    return {"weights": weights, "bounds": _bounds(bounds), "device": device, **normalisation}


def parse_model_options(
    weights_key: str | None, output_key: str | None, resize: str | None, crop: str | None
) -> dict[str, Any]:
    """Return those of the options that are given, as the library's arguments."""
    arguments = {
        "weights_key": weights_key,
        "output_key": int(output_key) if output_key and re.fullmatch(r"-?[0-9]{1,9}", output_key) else output_key,
        "resize": _parse_size(resize, "--resize"),
        "crop": _parse_size(crop, "--crop"),
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _parse_size(text: str | None, flag: str) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,8})(?:[,x]([1-9][0-9]{0,8}))?", text)):
        raise InputError(f"{flag} takes a number of pixels or HEIGHT,WIDTH, such as 224 or 64,48, not {text!r}.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _bounds(text: str | None) -> tuple[float, float] | None:
    given = numbers(text, "--bounds")
    if given is None:
        return None
    if len(given) != 2 or given[0] >= given[1]:
        raise InputError(f"--bounds takes a low and a higher value, such as 0,255, not {text!r}.")
    return given[0], given[1]


def threshold(value: float | None, eps: list[float] | list[str]) -> float:
    if value is not None and not eps:
        raise InputError("--fail-under needs a budget to judge at. Give --eps, such as 8/255.")
    if value is not None and not 0 <= value <= 1:
        raise InputError(f"--fail-under takes a share from 0 to 1, such as 0.4 for 40%, not {value:g}.")
    return value or 0.0


def threats(norms: list[str], budgets: list[float], specs: list[str] | None = None) -> Any:
    from feint.core.norms import THREATS
    from feint.evaluation.composite.spelling import parse

    if specs:
        if len(budgets) > len(norms):
            raise InputError("--threat takes one budget for each norm. For a curve, leave it out.")
        return parse(specs, [THREATS[norm](budget) for norm, budget in zip(norms, budgets, strict=False)])
    if len(norms) > 1:
        return feint.Union(*(THREATS[norm](budget) for norm, budget in zip(norms, budgets, strict=True)))
    return [THREATS[norms[0]](budget) for budget in budgets] or THREATS[norms[0]]()


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, such as momentum=0.9, not {text!r}.")
    try:
        return name.replace("-", "_"), ast.literal_eval(value.capitalize())
    except ValueError, TypeError, SyntaxError:
        return name.replace("-", "_"), value
