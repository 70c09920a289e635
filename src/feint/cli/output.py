"""What goes to standard output, and what must not."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from feint.core.binomial import compute_lower_bound
from feint.core.text import percent, printable

if TYPE_CHECKING:
    from feint.core.result import Result

_GATE_CONFIDENCE = 0.975
"""One-sided, so the bound is the lower end of the exact 95% interval."""


class Outcome(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the outcome, whether the user's code prints from Python or from C."""
    stdout, saved = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def say(text: str) -> None:
    """A message on standard error."""
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def show(outcome: Outcome, as_json: bool) -> None:
    print(json.dumps(outcome.to_dict(), allow_nan=False) if as_json else outcome, flush=True)


def conclude(result: Result, out: str | None, as_json: bool, fail_under: float, allow_unreliable: bool = False) -> int:
    """Show a result, and return the exit status."""
    from feint.report import print_summary

    if as_json:
        show(result, as_json)
    else:
        print_summary(result)
    if out is not None:
        say(f"The report is in {Path(out) / 'report.html'}")
    name, figure = "robust accuracy", result.robust_accuracy
    shown = percent(figure, result.samples)
    if result.subject.kind == "scenes":  # its mAP or mIoU is lower than the mean score of an image
        name, measure = next(iter(result.measures.items()))
        name, figure, shown = f"{name} under attack", measure.attacked[-1], measure.show(measure.attacked[-1])
    has_passed = check_threshold(result, name, figure, shown, fail_under)
    # Certificates are lower bounds, so they pass the threshold whatever the search missed.
    if has_passed and not (allow_unreliable or result.is_reliable or _is_certified_above(result, fail_under)):
        say(f"The {name}, {shown}, is unreliable, so it fails --fail-under. To accept it, give --allow-unreliable.")
        has_passed = False
    return int(not has_passed or result.counts["error"] > 0)


def _is_certified_above(result: Result, threshold: float) -> bool:
    return threshold == 0 or (result.cutoff is None and result.certified_accuracy >= threshold)


def check_threshold(result: Result, name: str, figure: float, shown: str, threshold: float) -> bool:
    """Return whether `figure` passes --fail-under, and say why if not. A cut run must pass with confidence."""
    if threshold == 0:
        return True
    if not figure >= threshold:
        say(f"The {name}, {shown}, is below --fail-under {threshold:g}.")
        return False
    if result.cutoff is None:
        return True
    if result.subject.kind == "scenes":
        reason = "has no confidence bound to compare with"
    elif (bound := compute_lower_bound(figure * result.samples, result.samples, _GATE_CONFIDENCE)) < threshold:
        reason = f"has a lower confidence bound of {percent(bound, result.samples)}, which is below"
    else:
        return True
    say(
        f"The {name}, {shown} on {result.samples:,} of {result.cutoff.total_samples:,} samples, {reason} "
        f"--fail-under {threshold:g}. Raise --{result.cutoff.limit.replace('_', '-')}, or continue the run with --out."
    )
    return False
