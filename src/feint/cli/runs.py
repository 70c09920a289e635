"""`feint check` and `feint compare`."""

from typing import Annotated

from typer import Argument, Option

import feint
from feint.cli import options, values
from feint.cli.output import say, show, stdout_to_stderr


def check(
    run: Annotated[str, Argument(metavar="RUN", help="A folder that --out wrote.")],
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="In place of the one that the run names.")
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="In place of the one that the run names.")
    ] = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    output_key: options.OutputKey = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    defenses: options.Defenses = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the Python files that the run names, as you would for your own run.")
    ] = False,
    device: options.Device = None,
    json: options.Json = False,
) -> int:
    """Score a stored run's examples again, with no attack code.

    Python code that the run names is run only if you give it, or --trust-code. Exits with 1 on a mismatch.
    """
    loading = values.parse_model_options(weights_key, output_key, resize, crop)
    with stdout_to_stderr():
        audit = feint.check(
            run, model, data, weights=weights, defenses=defenses, trust_code=trust_code, device=device, **loading
        )
    show(audit, json)
    return int(not audit.passed)


def compare(
    old: Annotated[str, Argument(metavar="OLD", help="The stored run of the old model.")],
    new: Annotated[str, Argument(metavar="NEW", help="The stored run of the new one, on the same data and budgets.")],
    fail_if_worse: Annotated[
        bool,
        Option("--fail-if-worse", help="Exit with 1 if the new model is less robust or less accurate, beyond chance."),
    ] = False,
    allow_unreliable: options.AllowUnreliable = False,
    json: options.Json = False,
) -> int:
    """Tell whether a new model is worse, sample by sample."""
    comparison = feint.compare(old, new)
    show(comparison, json)
    if fail_if_worse and comparison.is_partial and not (comparison.worse or comparison.better):
        say("A run was cut short, so --fail-if-worse could miss a loss. Continue both runs to their end.")
        return 1
    if fail_if_worse and not (comparison.worse or comparison.is_reliable or allow_unreliable):
        say("The new run is unreliable, so --fail-if-worse could miss a loss. To accept it, give --allow-unreliable.")
        return 1
    return int(fail_if_worse and comparison.worse)
